"""The values of the public API. Each mirrors the message of its name in inference.proto."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens and when to stop. None takes the checkpoint's default, or else is off."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Sequence[int] = ()
    stop: Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):  # it would pass for a sequence of one-letter strings
            raise TypeError(f"stop takes a list of strings, such as [{self.stop!r}]")


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """One token's log-probability and its likeliest alternatives, before penalties and temperature."""

    token_id: int
    logprob: float
    top_token_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Where and how a request ran."""

    placement: str
    prefill_pod: str
    decode_pod: str
    chunks: tuple[int, ...]
    transferred_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    migrations: int = 0


@dataclass(frozen=True, kw_only=True)
class Delta:
    """One message of a stream: a GenerateResponse."""

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    finish_reason: str | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    usage: Usage | None = None
    trace: Trace | None = None


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    architecture: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    defaults: Sampling
