"""A whole answer, joined up from the deltas of its stream."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from kvrelay_core.api import Delta, TokenLogprobs, ToolCall, Trace, Usage

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Experts: TypeAlias = "NDArray[Any] | None"


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    finish_reason: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    matched_stop: str | None = None
    routed_experts_npy: bytes = field(default=b"", repr=False)

    @property
    def routed_experts(self) -> _Experts:
        """[tokens - 1, layers, top_k], prompt included. None unless the server returns them."""
        import numpy as np  # every command imports this module, and few need NumPy

        return np.load(io.BytesIO(self.routed_experts_npy)) if self.routed_experts_npy else None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Its properties are those of the first choice."""

    choices: tuple[Choice, ...]
    prompt_logprobs: tuple[TokenLogprobs, ...]  # from the prompt's second token on
    usage: Usage
    trace: Trace

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> tuple[TokenLogprobs, ...]:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> str:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def routed_experts(self) -> _Experts:
        return self.choices[0].routed_experts


def join_deltas(deltas: Sequence[Delta]) -> Completion:
    if not deltas or deltas[-1].usage is None or deltas[-1].trace is None:
        raise ValueError("the stream ended before its usage and trace")
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return Completion(
        choices=tuple(_join_choice(own) for _, own in sorted(by_choice.items())),
        prompt_logprobs=tuple(entry for delta in deltas for entry in delta.prompt_logprobs),
        usage=deltas[-1].usage,
        trace=deltas[-1].trace,
    )


def _join_choice(deltas: Sequence[Delta]) -> Choice:
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(token_id for delta in deltas for token_id in delta.token_ids),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        finish_reason=str(deltas[-1].finish_reason),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_calls(piece for delta in deltas for piece in delta.tool_calls),
        matched_stop=deltas[-1].matched_stop,
        routed_experts_npy=b"".join(delta.routed_experts for delta in deltas),
    )


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls: list[list[ToolCall]] = []
    for piece in pieces:
        if piece.id:
            calls.append([])
        calls[-1].append(piece)
    return tuple(replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in calls)
