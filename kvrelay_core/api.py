"""The values of the public API. Each mirrors the message of its name in inference.proto."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = ""  # a JSON schema
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a stream, a piece with no id continues the arguments of the call before it."""

    id: str = ""
    name: str = ""
    arguments: str = ""  # a JSON object


@dataclass(frozen=True, kw_only=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str | None = None
    tool_name: str | None = None
    parallel_tool_calls: bool | None = None
    template_kwargs: str | None = None  # a JSON object
    allowed_tools: Sequence[str] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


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
    json_schema: str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] = ()
    cache_salt: str | None = None
    priority: int | None = None
    strict: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("stop", self.stop), ("choice", self.choice)):
            if isinstance(value, str):  # it would pass for a sequence of one-letter strings
                raise TypeError(f"{name} takes a list of strings, such as [{value!r}]")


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
    request_id: str = ""
    placement_reason: str = ""
    unenforced_keywords: tuple[str, ...] = ()
    cache_tier: str = ""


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
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    matched_stop: str | None = None
    routed_experts: bytes = b""  # the choice's .npy file, or over gRPC its next piece


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    architecture: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    defaults: Sampling
