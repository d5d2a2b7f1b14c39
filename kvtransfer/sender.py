"""The prefill pod's end of a transfer: cuts what the engine has computed into frames."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from kvrelay_core.api import TokenLogprobs
from kvtransfer.messages import Frame
from pod_engine.models.parts import Memory
from pod_engine.scheduler.plan import Computed

# A frame is copied on the asyncio loop at both ends. At this size that takes about a millisecond, so a
# transfer never holds up the tokens of a live stream.
_FRAME_BYTES = 1 << 20


def cut_frames(memory: Memory, computed: Computed, scores: list[TokenLogprobs]) -> Iterator[Frame]:
    """`scores` are by position, or empty. Each frame is read from its pool only when it is asked for."""
    for index, frame in enumerate(
        itertools.chain(_pages(memory, computed, scores), _state(memory, computed))
    ):
        yield replace(frame, chunks=() if index else computed.chunks, cached_tokens=computed.cached_tokens)


def _pages(memory: Memory, computed: Computed, scores: list[TokenLogprobs]) -> Iterator[Frame]:
    num_slots = max(1, _FRAME_BYTES // memory.pool.shape.slot_bytes)
    for offset in range(0, len(computed.slots), num_slots):
        start, slots = computed.start + offset, computed.slots[offset : offset + num_slots]
        kv = memory.pool.read(slots).view(torch.uint8).numpy().tobytes()
        yield Frame(start, kv, tuple(scores[start : start + len(slots)]))


def _state(memory: Memory, computed: Computed) -> Iterator[Frame]:
    if computed.state:
        data, end = memory.states[computed.state].numpy().view("uint8"), computed.start + len(computed.slots)
        for offset in range(0, len(data), _FRAME_BYTES):
            yield Frame(end, b"", state=data[offset : offset + _FRAME_BYTES].tobytes())
