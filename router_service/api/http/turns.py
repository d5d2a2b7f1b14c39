"""A chat's messages and their parts, as any of the HTTP APIs writes them.

Clients carry a history from one provider to another, so every route reads every API's parts.
"""

import json
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from kvrelay_core.api import Message, Tool, ToolCall
from router_service.api.http.objects import JsonObject, JsonText, List, Object, pass_over

_TEXTS = ("text", "input_text", "output_text", "refusal", "document", "search_result")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_UNREADABLE = "redacted_thinking"  # only the server that wrote it can decrypt it
_PARTS = (*_TEXTS, *_THOUGHTS, _UNREADABLE, "tool_use", "tool_result")


def _as_parts(content: object, info: ValidationInfo) -> list[Any]:
    """Content that is neither text nor parts, such as a tool's own result, is written as JSON."""
    if isinstance(content, str) or (isinstance(content, dict) and content.get("type") == "text"):
        content = [content]
    if not isinstance(content, list) or not all(map(_is_part, content)):
        content = [json.dumps(content, ensure_ascii=False)]
    parts = [{"text": each} if isinstance(each, str) else each for each in content]
    for kind in (part.get("type") or "text" for part in parts):
        if kind not in _PARTS:
            raise ValueError(f"has a part of type {json.dumps(kind)[:60]}; only text is supported")
        if kind == _UNREADABLE:
            pass_over(info, kind)
    return parts


def _is_part(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and ("type" in value or [*value] == ["text"]))


def _document_body(source: object) -> object:
    """A search result's source is its address."""
    match source:
        case str(text) | {"type": "text", "data": text} | {"type": "content", "content": text}:
            return text
    raise ValueError("is not text; only text is supported")


class Part(Object):
    type: str = "text"
    text: JsonText = ""
    refusal: JsonText = ""
    thinking: "Content" = []
    reasoning: "Content" = []
    summary: "Content" = []
    content: "Content" = []
    # A document's.
    title: JsonText = ""
    context: JsonText = ""
    source: Annotated["Content", BeforeValidator(_document_body)] = []
    # A call's, and its result's.
    id: JsonText = ""
    name: JsonText = ""
    input: JsonText = ""
    tool_use_id: JsonText = ""
    is_error: bool = False

    def words(self) -> str:
        inner = self.source + self.thinking + self.reasoning + (self.content or self.summary)
        own = (self.title, self.context, self.text, self.refusal, *(part.words() for part in inner))
        return "\n".join(filter(None, own))

    def result(self) -> Message:
        text = self.words()
        if self.is_error and not text.lower().startswith("error"):  # no template has a mark for a failure
            text = f"Error: {text}"
        return Message(role="tool", content=text, tool_call_id=self.tool_use_id)


Content = Annotated[List[Part], BeforeValidator(_as_parts)]
Part.model_rebuild()


def text_of(parts: list[Part]) -> str:
    return "\n".join(part.words() for part in parts if part.type in _TEXTS)


class CalledFunction(Object):
    name: JsonText = ""
    arguments: JsonText = ""
    input: JsonText = ""  # a custom tool's free text


class Call(Object):
    type: JsonText = ""
    id: JsonText = ""
    function: CalledFunction = CalledFunction()
    custom: CalledFunction | None = None

    def call(self) -> ToolCall:
        called = self.custom or self.function
        return ToolCall(id=self.id, name=called.name, arguments=called.arguments or called.input)


class Turn(Object):
    role: Annotated[str, Field(min_length=1)]
    content: Content = []
    refusal: JsonText = ""
    reasoning: JsonText = ""
    reasoning_content: JsonText = ""
    tool_calls: List[Call] = []
    function_call: CalledFunction | None = None
    tool_call_id: JsonText = ""
    name: JsonText = ""

    @model_validator(mode="wrap")
    @classmethod
    def _needs_content(cls, given: Any, validate: Any) -> Self:
        """A question whose text is under another name would otherwise vanish."""
        is_question = isinstance(given, dict) and given.get("role") in ("user", "system", "developer")
        if is_question and "content" not in given:
            raise ValueError("has no content")
        turn: Self = validate(given)
        return turn

    def messages(self) -> list[Message]:
        """Each result among its parts is a message of its own, and comes first."""
        results = [part.result() for part in self.content if part.type == "tool_result"]
        thought = "\n".join(part.words() for part in self.content if part.type in _THOUGHTS)
        own = Message(
            role=self.role,
            content=text_of(self.content) or self.refusal,
            reasoning=self.reasoning or self.reasoning_content or thought,
            tool_calls=self._calls(),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
        return [*results, own] if own.content or own.tool_calls or not results else results

    def _calls(self) -> list[ToolCall]:
        """A client that has them in two forms sends the same calls in each."""
        if self.tool_calls:
            return [each.call() for each in self.tool_calls]
        if self.function_call:
            return [ToolCall(name=self.function_call.name, arguments=self.function_call.arguments)]
        uses = (part for part in self.content if part.type == "tool_use")
        return [ToolCall(id=part.id, name=part.name, arguments=part.input) for part in uses]


def messages_of(turns: list[Turn]) -> list[Message]:
    return [message for turn in turns for message in turn.messages()]


class Function(Object):
    name: str
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False

    def tool(self) -> Tool:
        schema = json.dumps(self.parameters)
        return Tool(name=self.name, description=self.description, parameters=schema, strict=self.strict)
