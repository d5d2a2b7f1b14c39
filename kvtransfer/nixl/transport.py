"""Offers pages on a prefill pod. On a decode pod, fetches them and checks what came."""

import asyncio
import functools
import itertools
import json
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from kvtransfer.messages import Frame, Offer, Push
from kvtransfer.nixl.bays import Bays
from kvtransfer.nixl.moves import Moves, RefusedError
from kvtransfer.nixl.peer import MAX_COPIES, Way
from kvtransfer.nixl.planes import COMMON, Kind, stretches
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.ranks.spread import Spread

log = logging.getLogger(__name__)


class NixlTransport(Transport):
    loan_s = 60.0

    def __init__(self, shards: Shards, spread: Spread) -> None:
        super().__init__(shards, spread)
        memory = shards.own.memory
        self._page_size = memory.batch.page_size
        frame_pages, self._copies_per_stretch = shards.call("sizes")[0]
        self._frame_tokens = frame_pages * self._page_size
        self._bays = Bays(frame_pages)
        self._moves = Moves(shards)
        self._is_readable: dict[int, bool] = {}  # by the hash of the sources, once a frame has come
        self._writes: set[asyncio.Task[None]] = set()

    def frames(self, start: int, slots: Slots, state: int, lease: Hashable) -> Iterator[Frame]:
        for at in range(0, len(slots), self._frame_tokens):
            own = slots[at : at + self._frame_tokens]
            offer = self._offer("pages", pages := self._pages(own), len(own))
            if bay := self._take_bay(lease, pages):
                self._shards.call("gather", pages, bay[0])
                offer = replace(offer, places=tuple(bay))
            yield Frame(start + at, offer=offer)
        if state:
            yield Frame(start + len(slots), offer=self._offer("state", [state], 0))

    async def wait_for_turn(self, lease: Hashable) -> None:
        await self._bays.wait_for_turn(lease)

    def end_loan(self, lease: Hashable) -> None:
        self._bays.free(lease)

    def push(self, push: Push, lease: Hashable) -> None:
        if not push.targets:
            self._bays.free(lease, push.ticket)
            return
        self._writes.add(task := asyncio.create_task(self._write(push)))
        task.add_done_callback(self._writes.discard)

    def measure(self, frame: Frame) -> tuple[int, int]:
        offer, size = frame.offer or Offer(b"", 0, (), ()), self._page_size
        is_state = not offer.num_tokens and len(offer.places) == 1
        if not is_state and not (
            0 < len(offer.places) == -(-offer.num_tokens // size) and frame.start % size == 0
        ):
            raise TransferError(f"the frame for position {frame.start} does not offer whole pages")
        return offer.num_tokens, self.state_bytes * is_state

    async def store(
        self, frame: Frame, slots: Slots, state: int, offset: int, ask: Callable[[Push], None]
    ) -> None:
        """A partial page comes whole. Nothing reads its other slots before it has written them."""
        offer = frame.offer
        assert offer
        kind: Kind = "pages" if offer.num_tokens else "state"
        places = self._pages(slots) if offer.num_tokens else [state]
        step = self._bays.num_pages  # a pod with more ranks offers more at once than a bay here holds
        for at in range(0, len(places), step):
            part = replace(offer, places=offer.places[at : at + step])
            await self._fetch(part, kind, places[at : at + step], ask)
        if offer.places[0] < 0:
            ask(Push(offer.places[0], b"", False, (), ()))
        expected = dict(enumerate(offer.checksums, COMMON))
        if any(expected.get(head) != checksum for head, checksum in self._checksums(kind, places)):
            raise TransferError(f"what came for position {frame.start} is damaged: its checksum differs")

    async def _fetch(self, offer: Offer, kind: Kind, places: list[int], ask: Callable[[Push], None]) -> None:
        bay = self._take_bay(holder := object(), places)
        try:
            if not await self._read(offer, kind, bay or places):
                await self._receive(offer, kind, bay or places, ask)
            if bay:
                self._shards.call("scatter", places, bay[0])
        finally:
            self._bays.free(holder)

    def _take_bay(self, holder: Hashable, pages: list[int]) -> list[int] | None:
        """If the pages are scattered enough to need one. If none is free, they move in batches of copies."""
        num_stretches = len(stretches(pages)[0])
        if num_stretches == 1 or num_stretches * self._copies_per_stretch <= MAX_COPIES:
            return None
        return self._bays.take(holder, len(pages))

    async def _read(self, offer: Offer, kind: Kind, places: list[int]) -> bool:
        """False if it seems that no path can read from that pod."""
        if (is_readable := self._is_readable.get(hash(offer.sources))) is False:
            return False
        try:
            with self._moves.begin(Way("read", offer.sources), kind, offer.places, places) as ticket:
                await self._moves.wait("poll", ticket)
        except RefusedError:
            if is_readable:
                raise
            return False
        self._is_readable[hash(offer.sources)] = True
        return True

    async def _receive(
        self, offer: Offer, kind: Kind, places: list[int], ask: Callable[[Push], None]
    ) -> None:
        with self._moves.begin(Way("receive", offer.sources), kind, offer.places, places) as ticket:
            targets = _json(await self._moves.wait("target", ticket))
            ask(Push(ticket, targets, kind == "state", offer.places, tuple(places)))
            await self._moves.wait("poll", ticket)
        if hash(offer.sources) not in self._is_readable:
            self._is_readable[hash(offer.sources)] = False
            log.warning("NIXL has only TCP to a prefill pod: no RDMA, CUDA IPC or shared memory")

    async def _write(self, push: Push) -> None:
        way = Way("write", self._sources, push.targets)
        kind: Kind = "state" if push.is_state else "pages"
        try:
            with self._moves.begin(way, kind, push.source_places, push.target_places, push.ticket) as ticket:
                await self._moves.wait("poll", ticket)
        except TransferError as error:
            log.warning("A write to a decode pod failed: %s", error)

    @functools.cached_property
    def _sources(self) -> bytes:
        return _json(self._shards.call("card"))

    def _offer(self, kind: Kind, places: Sequence[int], num_tokens: int) -> Offer:
        by_head = {COMMON: 0} | dict(self._checksums(kind, places))
        return Offer(
            self._sources, num_tokens, tuple(places), tuple(by_head[head] for head in sorted(by_head))
        )

    def _checksums(self, kind: Kind, places: Sequence[int]) -> Iterator[tuple[int, int]]:
        return itertools.chain(*self._shards.call("checksums", kind, places))

    def _pages(self, slots: Slots) -> list[int]:
        return [slot // self._page_size for slot in slots[:: self._page_size].tolist()]


def _json(cards: object) -> bytes:
    return json.dumps(cards, separators=(",", ":")).encode()
