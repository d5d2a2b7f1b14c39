"""Offers pages on a prefill pod. On a decode pod, fetches them and checks what came."""

import asyncio
import functools
import json
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from kvtransfer.messages import Frame, Offer, Push
from kvtransfer.nixl.bays import Bays
from kvtransfer.nixl.moves import Moves, RefusedError
from kvtransfer.nixl.peer import MAX_COPIES, Way
from kvtransfer.offers import OfferingTransport
from kvtransfer.planes import stretches
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError
from pod_engine.cache.allocator import Slots
from pod_engine.cache.group import Region

log = logging.getLogger(__name__)


class NixlTransport(OfferingTransport):
    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        sizes = shards.call("sizes")[0]
        self._bays = [Bays(frame_blocks) for frame_blocks, _ in sizes]  # by group
        self._copies_per_stretch = [copies for _, copies in sizes]
        self._moves = Moves(shards)
        self._is_readable: dict[int, bool] = {}  # by the hash of the sources, once a frame has come
        self._writes: set[asyncio.Task[None]] = set()

    def frames(self, regions: Sequence[Region], lease: Hashable) -> Iterator[Frame]:
        for group, start, places in regions:
            step = self._bays[group].num_pages * self.stores[group].block_places
            for at in range(0, len(places), step):
                offer = self._offer(self._sources, group, places[at : at + step])
                if bay := self._take_bay(lease, group, offer.blocks):
                    self.shards.call("gather", group, offer.blocks, bay[0])
                    offer = replace(offer, blocks=tuple(bay))
                yield Frame(start + at, group, offer=offer)

    async def wait_for_turn(self, lease: Hashable) -> None:
        for bays in self._bays:
            await bays.wait_for_turn(lease)

    def end_loan(self, lease: Hashable) -> None:
        for bays in self._bays:
            bays.free(lease)

    def push(self, push: Push, lease: Hashable) -> None:
        if not push.targets:
            self._bays[push.group].free(lease, push.ticket)
            return
        self._writes.add(task := asyncio.create_task(self._write(push)))
        task.add_done_callback(self._writes.discard)

    async def store(self, frame: Frame, places: Slots, ask: Callable[[Push], None]) -> None:
        offer, group, blocks = frame.offer, frame.group, self._blocks(frame.group, places)
        assert offer
        step = self._bays[group].num_pages  # a pod with more ranks offers more at once than a bay here holds
        for at in range(0, len(blocks), step):
            await self._fetch(
                replace(offer, blocks=offer.blocks[at : at + step]), group, blocks[at : at + step], ask
            )
        if offer.blocks[0] < 0:
            ask(Push(offer.blocks[0], b"", group, (), ()))
        self._check(frame, offer, blocks)

    async def _fetch(self, offer: Offer, group: int, blocks: list[int], ask: Callable[[Push], None]) -> None:
        bay = self._take_bay(holder := object(), group, blocks)
        try:
            if not await self._read(offer, group, bay or blocks):
                await self._receive(offer, group, bay or blocks, ask)
            if bay:
                self.shards.call("scatter", group, blocks, bay[0])
        finally:
            self._bays[group].free(holder)

    def _take_bay(self, holder: Hashable, group: int, blocks: Sequence[int]) -> list[int] | None:
        """If the blocks are scattered enough to need one. If none is free, they move in batches of copies."""
        num_stretches = len(stretches(blocks)[0])
        if num_stretches == 1 or num_stretches * self._copies_per_stretch[group] <= MAX_COPIES:
            return None
        return self._bays[group].take(holder, len(blocks))

    async def _read(self, offer: Offer, group: int, blocks: list[int]) -> bool:
        """False if it seems that no path can read from that pod."""
        if (is_readable := self._is_readable.get(hash(offer.sources))) is False:
            return False
        try:
            with self._moves.begin(Way("read", offer.sources), group, offer.blocks, blocks) as ticket:
                await self._moves.wait("poll", ticket)
        except RefusedError:
            if is_readable:
                raise
            return False
        self._is_readable[hash(offer.sources)] = True
        return True

    async def _receive(
        self, offer: Offer, group: int, blocks: list[int], ask: Callable[[Push], None]
    ) -> None:
        with self._moves.begin(Way("receive", offer.sources), group, offer.blocks, blocks) as ticket:
            targets = _json(await self._moves.wait("target", ticket))
            ask(Push(ticket, targets, group, offer.blocks, tuple(blocks)))
            await self._moves.wait("poll", ticket)
        if hash(offer.sources) not in self._is_readable:
            self._is_readable[hash(offer.sources)] = False
            log.warning("NIXL has only TCP to a prefill pod: no RDMA, CUDA IPC or shared memory")

    async def _write(self, push: Push) -> None:
        way = Way("write", self._sources, push.targets)
        try:
            with self._moves.begin(
                way, push.group, push.source_blocks, push.target_blocks, push.ticket
            ) as ticket:
                await self._moves.wait("poll", ticket)
        except TransferError as error:
            log.warning("A write to a decode pod failed: %s", error)

    @functools.cached_property
    def _sources(self) -> bytes:
        return _json(self.shards.call("card"))


def _json(cards: object) -> bytes:
    return json.dumps(cards, separators=(",", ":")).encode()
