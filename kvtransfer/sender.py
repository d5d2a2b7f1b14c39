"""The prefill pod's end of a transfer: cuts what the engine has computed into frames."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay_core.api import TokenLogprobs
from kvtransfer.messages import Frame
from pod_engine.cache.allocator import Slots
from pod_engine.models.parts import Memory
from pod_engine.scheduler.plan import Computed

# A frame is copied on the asyncio loop at both ends. At this size that takes about a millisecond, so a
# transfer never holds up the tokens of a live stream.
_FRAME_BYTES = 1 << 20


_Pending = Callable[[], Frame]


def cut_frames(memory: Memory, computed: Computed, scores: list[TokenLogprobs]) -> Iterator[Frame]:
    """`scores` are by position, or empty. A GPU copies the next frame out while this one is being sent."""
    pending = itertools.chain(_pages(memory, computed, scores), _state(memory, computed), [None])
    for index, (frame, _) in enumerate(itertools.pairwise(pending)):
        assert frame
        yield replace(
            frame(), chunks=() if index else computed.chunks, cached_tokens=computed.cached_tokens
        ).sealed()


def _pages(memory: Memory, computed: Computed, scores: list[TokenLogprobs]) -> Iterator[_Pending]:
    def begin(start: int, slots: Slots) -> _Pending:
        kv = memory.device.download(lambda: memory.pool.read(slots))
        return lambda: Frame(start, kv(), tuple(scores[start : start + len(slots)]))

    num_slots = max(1, _FRAME_BYTES // memory.pool.shape.slot_bytes)
    for offset in range(0, len(computed.slots), num_slots):
        yield begin(computed.start + offset, computed.slots[offset : offset + num_slots])


def _state(memory: Memory, computed: Computed) -> Iterator[_Pending]:
    def begin(piece: Tensor) -> _Pending:
        state = memory.device.download(lambda: piece)
        return lambda: Frame(computed.start + len(computed.slots), b"", state=state())

    if computed.state:
        values = memory.states[computed.state]
        yield from map(begin, torch.split(values, _FRAME_BYTES // values.itemsize))
