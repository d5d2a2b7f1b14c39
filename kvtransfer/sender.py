"""The prefill pod's end of a transfer: cuts what the engine has computed into frames."""

from collections.abc import Iterator

import torch

from kvrelay_core.api import TokenLogprobs
from kvrelay_kernels.interface import KVPool
from kvtransfer.messages import Frame
from pod_engine.scheduler.plan import Computed

# A frame is copied on the asyncio loop at both ends. At this size that takes about a millisecond, so a
# transfer never holds up the tokens of a live stream.
_FRAME_BYTES = 1 << 20


def cut_frames(pool: KVPool, computed: Computed, scores: list[TokenLogprobs]) -> Iterator[Frame]:
    """`scores` are by position, or empty. Each frame is read from the pool only when it is asked for."""
    num_slots = max(1, _FRAME_BYTES // pool.shape.slot_bytes)
    for offset in range(0, len(computed.slots), num_slots):
        start, slots = computed.start + offset, computed.slots[offset : offset + num_slots]
        yield Frame(
            start=start,
            kv=pool.read(slots).view(torch.uint8).numpy().tobytes(),
            logprobs=tuple(scores[start : start + len(slots)]),
            chunks=() if offset else computed.chunks,
            cached_tokens=computed.cached_tokens,
        )
