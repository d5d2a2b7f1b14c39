"""The parts of a message's content, as any of the HTTP APIs writes them."""

import json
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from kvrelay_core.api import Message, ToolCall
from router_service.api.http.objects import JsonObject, JsonText, List, Object, pass_over

# The fields that are read, for each type of part.
_TEXTS = {
    **dict.fromkeys(["text", "input_text", "output_text"], ("text",)),
    "refusal": ("refusal",),
    "document": ("title", "context", "source"),
    "search_result": ("title", "source", "content"),
}
_THOUGHTS = dict.fromkeys(
    ["thinking", "reasoning", "reasoning_text", "summary_text"],
    ("text", "thinking", "reasoning", "summary", "content"),
)
_CALLS = dict.fromkeys(
    ["tool_use", "tool_call", "function_call"], ("id", "call_id", "name", "input", "args", "arguments")
)
_FIELDS = _TEXTS | _THOUGHTS | _CALLS | {"tool_result": ("tool_use_id", "content", "is_error")}
_NOTES = {"type", "id", "index", "cache_control", "annotations", "citations", "logprobs", "signature"}
_UNREADABLE = "redacted_thinking"  # only the server that wrote it can decrypt it
_MEDIA = re.compile("image|audio|video|media|upload|input_file")
_FILE_BODIES = {"file", "file_id", "file_data", "data", "base64", "source", "url"}


def _as_parts(content: object, info: ValidationInfo) -> list[JsonObject]:
    """What is no known part, such as a tool's own result, is written as JSON for the model to see."""
    items = [each for each in (content if isinstance(content, list) else [content]) if each is not None]
    parts = [_as_part(each, info) for each in items]
    if items and not any(parts):
        return [_as_json(content)]
    written = (part or _as_json(item) for part, item in zip(parts, items, strict=True))
    return [part for part in written if part["type"] != _UNREADABLE]


def _as_part(item: object, info: ValidationInfo) -> JsonObject | None:
    if not isinstance(item, dict):
        return {"type": "text", "text": item} if isinstance(item, str) else None
    kind = str(item.get("type") or ("text" if item.keys() - _NOTES == {"text"} else ""))
    if _MEDIA.search(kind) or (kind == "file" and item.keys() & _FILE_BODIES):
        raise ValueError(f"has a part of type {json.dumps(kind)[:60]}; only text is supported")
    if kind == _UNREADABLE:
        pass_over(info, kind)
        return {"type": kind}
    read = {name: item[name] for name in _FIELDS.get(kind, ()) if item.get(name) is not None}
    unread = [name for name, value in item.items() if name not in read and name != "type" and value]
    if kind not in _FIELDS or (not read and kind not in _THOUGHTS and not _NOTES.issuperset(unread)):
        return None
    for name in unread:
        pass_over(info, name)
    return read | {"type": kind}


def _as_json(value: object) -> JsonObject:
    return {"type": "text", "text": json.dumps(value, ensure_ascii=False)}


def _document_body(source: object) -> object:
    """A search result's source is its address."""
    match source:
        case str(text) | {"type": "text", "data": text} | {"type": "content", "content": text}:
            return text
    raise ValueError("is not text; only text is supported")


class Called(Object):
    """Each client has its own name for a call's arguments."""

    id: JsonText = ""
    call_id: JsonText = ""
    name: JsonText = ""
    arguments: JsonText = ""
    args: JsonText = ""
    input: JsonText = ""

    def call(self) -> ToolCall:
        return ToolCall(
            id=self.call_id or self.id, name=self.name, arguments=self.arguments or self.args or self.input
        )


class Part(Called):
    type: str
    text: JsonText = ""
    refusal: JsonText = ""
    thinking: "Content" = []
    reasoning: "Content" = []
    summary: "Content" = []
    content: "Content" = []
    title: JsonText = ""
    context: JsonText = ""
    source: Annotated["Content", BeforeValidator(_document_body)] = []
    tool_use_id: JsonText = ""
    is_error: Any = False

    def words(self) -> str:
        inner = self.source + self.thinking + self.reasoning + (self.content or self.summary)
        own = (self.title, self.context, self.text, self.refusal, self.call().arguments, all_words(inner))
        return "\n".join(filter(None, own))

    def result(self) -> Message:
        text = self.words()
        if self.is_error and not text.lower().startswith("error"):  # no template has a mark for a failure
            text = f"Error: {text}"
        return Message(role="tool", content=text, tool_call_id=self.tool_use_id)


Content = Annotated[List[Part], BeforeValidator(_as_parts)]
Part.model_rebuild()


def all_words(parts: list[Part]) -> str:
    return "\n".join(part.words() for part in parts)


def text_of(parts: list[Part]) -> str:
    return all_words([part for part in parts if part.type in _TEXTS])


def thought_of(parts: list[Part]) -> str:
    return all_words([part for part in parts if part.type in _THOUGHTS])


def calls_of(parts: list[Part]) -> list[ToolCall]:
    return [part.call() for part in parts if part.type in _CALLS]


def results_of(parts: list[Part]) -> list[Message]:
    return [part.result() for part in parts if part.type == "tool_result"]
