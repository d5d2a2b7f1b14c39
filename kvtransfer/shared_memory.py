"""--transfer auto, on CPUs: a decode pod copies pages straight out of the pools of a pod on its machine.

It maps them for one frame at a time, so it keeps none of a dead pod's memory alive.
"""

import functools
import json
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from kvrelay_kernels.shared_memory import SharedMemory, map_memory
from kvtransfer.inline import InlineTransport
from kvtransfer.messages import Frame, Push
from kvtransfer.offers import OfferingShard, OfferingTransport
from kvtransfer.planes import stretches
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.cache.group import Region
from pod_engine.execution.stores import CacheStore

# For each rank. A frame is copied and summed on the event loop, in about a millisecond.
_FRAME_BYTES = 2 << 20

# Of a rank: its file's name, and for each cache group's planes their first part, shape, offset and strides.
Card = dict[str, Any]

log = logging.getLogger(__name__)


class SharedMemoryShard(OfferingShard):
    def __init__(self, stores: Sequence[CacheStore], device: SharedMemory) -> None:
        super().__init__(stores, device)
        self._memory = device

    def card(self) -> Card:
        groups = [
            [
                [first, list(words.shape), self._memory.offset_of(words), words.numpy().strides]
                for words, first in planes.planes
            ]
            for planes in self._planes
        ]
        return {"file": self._memory.file_name, "groups": groups}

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
        runs, mapped = list(zip(*stretches(source, target), strict=True)), functools.cache(map_memory)
        for index, (words, own_first) in enumerate(self._planes[group].planes):
            lacking = words.numpy()  # the parts from `start` on, which the ranks hold in rising order
            for card in cards:
                first, shape, offset, strides = card["groups"][group][index]
                start = own_first + words.shape[1] - lacking.shape[1]
                if (count := min(lacking.shape[1], first + shape[1] - start)) <= 0:
                    continue
                theirs = np.ndarray(shape, np.int32, mapped(card["file"]), offset, strides)[
                    :, start - first :
                ]
                for at, length in runs:
                    blocks = theirs[:, :count, source[at] : source[at] + length]
                    lacking[:, :count, target[at] : target[at] + length] = blocks
                lacking = lacking[:, count:]


class SharedMemoryTransport(OfferingTransport):
    """With a pod that it shares no memory with, frames carry the bytes."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        cards = shards.call("card")
        self.memory_name = cards[0]["file"]
        self._sources = json.dumps(cards, separators=(",", ":")).encode()
        self._frame_blocks = shards.call("frame_blocks")[0]
        self._inline = InlineTransport(shards)
        self._has_fetched = False

    def towards(self, memory_name: str) -> Transport:
        """If this pod can map the decode pod's memory, that one can most likely map this one's."""
        try:
            map_memory(memory_name).close()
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

    def store(self, frame: Frame, places: Slots, ask: Callable[[Push], None]) -> None:
        if not (offer := frame.offer):
            self._inline.store(frame, places, ask)
            return
        blocks = self._blocks(frame.group, places)
        failures = self._shards.call("fetch", json.loads(offer.sources), frame.group, offer.blocks, blocks)
        for is_refused, reason in filter(None, failures):
            if is_refused:
                self.memory_name = ""
                reason += ". Pages travel over gRPC from now on"
            raise TransferError(f"the prefill pod's memory can't be read: {reason}")
        self._check(frame, offer, blocks)
        if not self._has_fetched:
            self._has_fetched = True
            log.info("Pages from prefill pods on this machine come through shared memory (memfd)")
