"""A whole answer, joined up from the deltas of its stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_core.api import Delta, TokenLogprobs, Trace, Usage


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    finish_reason: str


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`text`, `token_ids`, `logprobs` and `finish_reason` are those of the first choice."""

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


def join_deltas(deltas: Sequence[Delta]) -> Completion:
    if not deltas or deltas[-1].usage is None or deltas[-1].trace is None:
        raise ValueError("the stream ended before its usage and trace")
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return Completion(
        choices=tuple(
            Choice(
                text="".join(delta.text for delta in own),
                token_ids=tuple(token_id for delta in own for token_id in delta.token_ids),
                logprobs=tuple(entry for delta in own for entry in delta.logprobs),
                finish_reason=str(own[-1].finish_reason),
            )
            for _, own in sorted(by_choice.items())
        ),
        prompt_logprobs=tuple(entry for delta in deltas for entry in delta.prompt_logprobs),
        usage=deltas[-1].usage,
        trace=deltas[-1].trace,
    )
