"""The JSON bodies that the OpenAI routes take: each field's name and type, and what is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kvrelay_core.errors import InvalidRequestError
from router_service.request.served_model import check_lengths, check_messages

JsonObject = dict[str, Any]

# Parsing holds the GIL for longer the more values a body has. Counting commas and brackets bounds them.
_MAX_VALUES = 1 << 20
# pydantic holds the GIL while it collects errors, so fields are limited and a list stops at its first error.
_MAX_FIELDS = 100
_LISTS = ("logit_bias", "stop_token_ids", "stop", "choice", "guided_choice", "content")
T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]


class BodyError(InvalidRequestError):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class _Object(pydantic.BaseModel):
    """Null is the same as absent. An unknown field is refused, because it might have changed the answer."""

    model_config = ConfigDict(strict=True, extra="forbid")
    HARMLESS: ClassVar[set[str]] = set()  # fields that can't change the answer, and are ignored
    NEUTRAL: ClassVar[JsonObject] = {}  # fields that are accepted only at these values

    @model_validator(mode="before")
    @classmethod
    def _drop_what_means_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"has {len(given)} fields, and so some that are not supported")
        check_lengths(**{name: given[name] for name in _LISTS if isinstance(given.get(name), list | dict)})
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.HARMLESS and value != cls.NEUTRAL.get(name)
        }

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if (count := sum(map(data.count, (b",", b"[", b"{")))) > _MAX_VALUES:
            raise InvalidRequestError(
                f"the body has {count} commas and opening brackets; the limit is {_MAX_VALUES}"
            )
        try:
            given = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
        if isinstance(given, dict) and isinstance(messages := given.get("messages"), list):
            check_messages(messages)
        return cls.read(given)

    @classmethod
    def read(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        steps = (step for step in error["loc"] if step != "[key]")
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps)[1:]
        match error["type"]:
            case "extra_forbidden" if path in cls.NEUTRAL:
                reason = f"is supported only as {json.dumps(cls.NEUTRAL[path])}"
            case "extra_forbidden":
                reason = "is not supported"
            case "missing":
                reason = "is required"
            case "value_error":
                reason = str(error["ctx"]["error"])
            case "model_type" | "dict_type":
                reason = "should be an object"
            case _:
                reason = f"{error['msg'].removeprefix('Input ')}, not {json.dumps(error['input'])[:60]}"
        raise BodyError(path, f"{path or 'the body'} {reason}")


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _prompts(value: object) -> list[str | list[int]]:
    def is_prompt(each: object) -> bool:
        return isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})

    prompts = [value] if is_prompt(value) else value
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("should be text, a list of token ids, or a list of either")
    return prompts


def _text(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"has a part of type {json.dumps(kind)[:60]}; only text is supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("has a text part with no text")
    return "\n".join(part["text"] for part in content)


def _json_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict) else value


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 11):
        raise ValueError("should be a token id")
    return int(key)


JsonText = Annotated[str, BeforeValidator(_json_text)]


class StreamOptions(_Object):
    HARMLESS = {"include_obfuscation"}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(_Object):
    HARMLESS = {"name", "description", "strict"}  # a schema is always enforced
    value: JsonObject = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(_Object):
    json_schema: JsonText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = Field(default=None, min_length=1)


class Body(_Object):
    HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    HARMLESS |= {"prompt_cache_key", "prompt_cache_retention"}
    NEUTRAL = {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "bad_words": [],
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "include_stop_str_in_output": False,
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: str | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[Annotated[int, BeforeValidator(_token_id)], float], Field(fail_fast=True)] = {}
    seed: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: List[int] = []
    stop: Annotated[List[str], BeforeValidator(_listed)] = []
    prompt_logprobs: int | None = None
    n: int | None = None
    cache_salt: str | None = None
    priority: int | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = Field(default=None, min_length=1)


class CompletionBody(Body):
    NEUTRAL = Body.NEUTRAL | {"suffix": "", "add_special_tokens": True}
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: int | None = None


class CalledFunction(_Object):
    HARMLESS = {"parsed_arguments"}
    name: str
    arguments: JsonText = ""


class Call(_Object):
    HARMLESS = {"index"}
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    HARMLESS = {"annotations", "parsed", "refusal", "cache_control", "provider_specific_fields"}
    role: Annotated[str, Field(min_length=1)]
    content: Annotated[str | None, BeforeValidator(_text)] = None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: List[Call] = []
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("has no content")
        return self


class Function(_Object):
    name: str
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


def _tool_choice(value: object) -> object:
    if value in ("auto", "none", "required"):
        return {"mode": value}
    match value:
        case {"type": "function", "function": {"name": str(name)}}:
            return {"name": name}
    raise ValueError('should be auto, none, required or {"type": "function", "function": {"name": ...}}')


class ToolChoice(_Object):
    mode: str | None = None
    name: str | None = None


class ChatBody(Body):
    NEUTRAL = Body.NEUTRAL | {
        "echo": False,
        "modalities": ["text"],
        "add_generation_prompt": True,
        "continue_final_message": False,
        "add_special_tokens": False,
        "include_reasoning": True,
    }
    messages: List[Message]
    tools: List[Tool] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
