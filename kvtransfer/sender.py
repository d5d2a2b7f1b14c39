"""The prefill pod's end of a transfer: cuts what the engine has computed into frames."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from kvrelay_core.api import TokenLogprobs
from kvtransfer.messages import Frame
from kvtransfer.transport import Transport
from pod_engine.scheduler.plan import Computed


def cut_frames(
    transport: Transport, computed: Computed, scores: list[TokenLogprobs], lease: Hashable
) -> Iterator[Frame]:
    """`scores` are by position, or empty."""
    for index, frame in enumerate(transport.frames(computed.start, computed.slots, computed.state, lease)):
        yield replace(
            frame,
            logprobs=tuple(scores[frame.start : frame.start + transport.measure(frame)[0]]),
            chunks=() if index else computed.chunks,
            cached_tokens=computed.cached_tokens,
        ).sealed()
