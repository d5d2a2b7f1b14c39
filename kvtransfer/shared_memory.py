"""--transfer auto, on CPUs: a decode pod copies pages straight out of the pools of a pod on its machine.

It opens their file for one frame at a time, so it keeps none of a dead pod's memory alive. It reads the file,
which takes a quarter of the time of mapping it.
"""

import asyncio
import functools
import json
import logging
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvrelay_kernels.shared_memory import SharedMemory, open_memory
from kvtransfer.inline import InlineTransport
from kvtransfer.messages import Frame, Offer, Push
from kvtransfer.offers import OfferingShard, OfferingTransport
from kvtransfer.planes import strands, stretches
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.cache.group import Region
from pod_engine.execution.stores import CacheStore

# For each rank. A frame is summed on the event loop, in under a millisecond.
_FRAME_BYTES = 4 << 20

# Of a rank: its file's name, and each cache group's outline, with offsets in that file for addresses.
Card = dict[str, Any]

log = logging.getLogger(__name__)


class SharedMemoryShard(OfferingShard):
    def __init__(self, stores: Sequence[CacheStore], device: SharedMemory) -> None:
        super().__init__(stores, device)
        self._memory = device
        self._strands = [planes.arrays() for planes in self._planes]

    def file_name(self) -> str:
        return self._memory.file_name

    def card(self) -> Card:
        outlines = [planes.outline(address_of=self._memory.offset_of) for planes in self._planes]
        return {"file": self._memory.file_name, "groups": outlines}

    def frame_blocks(self) -> list[int]:
        """By group."""
        return [max(1, _FRAME_BYTES // planes.block_bytes) for planes in self._planes]

    def fetch(
        self, cards: Sequence[Card], group: int, source: Sequence[int], target: Sequence[int]
    ) -> tuple[bool, str] | None:
        """Copy this rank's parts of the blocks. If that fails: whether access was refused, and why."""
        try:
            self._copy(cards, group, source, target)
        except (OSError, ValueError) as error:
            return isinstance(error, PermissionError), str(error)
        return None

    def _copy(self, cards: Sequence[Card], group: int, source: Sequence[int], target: Sequence[int]) -> None:
        runs = [(source[at], target[at], count) for at, count in zip(*stretches(source, target), strict=True)]
        lacking = dict(self._strands[group])  # several ranks may hold the same strand
        for card in cards:
            with open_memory(card["file"]) as file:
                for name, (offset, stride, _) in strands(card["groups"][group]).items():
                    if (own := lacking.pop(name, None)) is not None:
                        for theirs, ours, count in runs:
                            os.preadv(
                                file.fileno(), [own[ours : ours + count].data], offset + theirs * stride
                            )


class SharedMemoryTransport(OfferingTransport):
    """With a pod that it shares no memory with, frames carry the bytes."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        self.memory_name = shards.call("file_name")[0]
        self._frame_blocks = shards.call("frame_blocks")[0]
        self._inline = InlineTransport(shards)
        self._copier = ThreadPoolExecutor(1, "page copies")
        self._has_fetched = False

    @functools.cached_property
    def _sources(self) -> bytes:
        return json.dumps(self.shards.call("card"), separators=(",", ":")).encode()

    def towards(self, memory_name: str) -> Transport:
        """If this pod can open the decode pod's memory, that one can most likely open this one's."""
        try:
            open_memory(memory_name).close()
        except (OSError, ValueError):
            return self._inline
        return self

    def frames(self, regions: Sequence[Region], lease: Hashable) -> Iterator[Frame]:
        for region in regions:
            (group, start, places), size = region, self.stores[region.group].block_places
            if start % size:  # another pod's frames have broken off in the middle of a page
                yield from self._inline.frames([region], lease)
                continue
            for at in range(0, len(places), step := self._frame_blocks[group] * size):
                yield Frame(
                    start + at, group, offer=self._offer(self._sources, group, places[at : at + step])
                )

    def measure(self, frame: Frame) -> int:
        return super().measure(frame) if frame.offer else self._inline.measure(frame)

    def store(self, frame: Frame, places: Slots, ask: Callable[[Push], None]) -> Awaitable[None] | None:
        if frame.offer:
            return self._fetch(frame, frame.offer, self._blocks(frame.group, places))
        self._inline.store(frame, places, ask)
        return None

    async def _fetch(self, frame: Frame, offer: Offer, blocks: list[int]) -> None:
        """Memory's first touch can take tens of milliseconds, so streams must not wait for the copy."""
        own = self.shards.own
        assert isinstance(own, SharedMemoryShard)
        arguments = json.loads(offer.sources), frame.group, offer.blocks, blocks
        copying = asyncio.get_running_loop().run_in_executor(self._copier, own.fetch, *arguments)
        try:
            failures = [*self.shards.call_others("fetch", *arguments), await asyncio.shield(copying)]
        finally:
            await asyncio.wait([copying])
        for is_refused, reason in filter(None, failures):
            if is_refused:
                self.memory_name = ""
                reason += ". Pages travel over gRPC from now on"
            raise TransferError(f"the prefill pod's memory can't be read: {reason}")
        self._check(frame, offer, blocks)
        if not self._has_fetched:
            self._has_fetched = True
            log.info("Pages from prefill pods on this machine come through shared memory (memfd)")
