"""The prefill pod's end of a transfer: cuts what the engine has computed into frames."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from kvrelay_core.request import Scores
from kvtransfer.messages import Frame
from kvtransfer.transport import Transport
from pod_engine.scheduler.plan import Computed

_FRAME_SCORES = 256  # each is built on the event loop


def region_frames(transport: Transport, computed: Computed, lease: Hashable) -> Iterator[Frame]:
    for index, frame in enumerate(transport.frames(computed.regions, lease)):
        yield replace(
            frame,
            chunks=() if index else computed.chunks,
            cached_tokens=computed.cached_tokens,
            cache_tier=computed.cache_tier,
        ).sealed()


def score_frames(scores: Scores, start: int) -> Iterator[Frame]:
    """They travel apart from the regions, since a layer with a window sends none for most of a prompt."""
    for at in range(0, len(scores.logprobs), _FRAME_SCORES):
        yield Frame(start + at, logprobs=scores.logprobs[at : at + _FRAME_SCORES]).sealed()
