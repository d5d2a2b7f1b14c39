"""The JSON bodies of the chat and completion routes: each field's name and type."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router_service.api.http.objects import JsonObject, JsonText, List, Object, Options, Whole
from router_service.api.http.options import GenerationBody
from router_service.api.http.turns import Function, Turn


def _prompts(value: object) -> list[str | list[int]]:
    def is_prompt(each: object) -> bool:
        return isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})

    prompts = [value] if is_prompt(value) else value
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("should be text, a list of token ids, or a list of either")
    return prompts


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Options):
    HARMLESS = frozenset({"description"})
    name: str = ""
    value: JsonObject = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Options):
    """The Responses API has the schema's fields here, and the others have them under json_schema."""

    HARMLESS = NamedSchema.HARMLESS
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    name: str = ""
    value: JsonObject | None = Field(default=None, alias="schema")
    strict: bool = False


class StructuredOutputs(Options):
    json_schema: JsonText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = Field(default=None, min_length=1)


class Body(GenerationBody):
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    prompt_logprobs: Whole | None = None
    n: Whole | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = Field(default=None, min_length=1)


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: Annotated[Whole | None, BeforeValidator(lambda value: None if value is False else value)] = None


class Tool(Object):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Object):
    mode: str | None = None
    name: str | None = None
    allowed: List[str] = []


def _tool_choice(value: object) -> object:
    """The chat route nests what the Responses API and the older `function_call` have at the top."""
    if value in ("auto", "none", "required"):
        return {"mode": value}
    match value.get("allowed_tools", value) if isinstance(value, dict) else None:
        case {"type": "auto" | "none" | "required" as mode}:
            return {"mode": mode}
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = list(map(_function_name, tools))
            return {"mode": mode if allowed or mode == "required" else "none", "allowed": allowed}
    return {"name": _function_name(value)}


def _function_name(value: object) -> str:
    match value:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ValueError('should be auto, none, required, allowed_tools or {"type": "function", ...} with a name')


AnyToolChoice = Annotated[ToolChoice, BeforeValidator(_tool_choice)]


class Reasoning(Object):
    effort: str | None = None
    enabled: bool | None = None
    summary: str | None = None


def _is_on(value: object) -> object:
    return value.get("type") != "disabled" if isinstance(value, dict) else value


class ChatFields(Object):
    messages: List[Turn]
    tools: List[Tool] = []
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: List[Function] = []
    function_call: AnyToolChoice | None = None
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    # The switch for thinking, as Qwen's, Ollama's and DeepSeek's clients send it.
    enable_thinking: bool | None = None
    think: bool | None = None
    thinking: Annotated[bool | None, BeforeValidator(_is_on)] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatBody(Body, ChatFields):
    logprobs: bool = False
    top_logprobs: Whole | None = None
