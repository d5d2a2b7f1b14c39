"""A chat's messages and tools. Clients carry a history between providers, so every route reads all forms."""

import json
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kvrelay_core.api import Message, Tool, ToolCall
from router_service.api.http.objects import JsonObject, JsonText, List, Object
from router_service.api.http.parts import (
    Called,
    Content,
    all_words,
    calls_of,
    results_of,
    text_of,
    thought_of,
)

_OTHER_NAMES_OF_CONTENT = ("text", "parts", "output", "result", "message", "value", "body", "data")
_NAMES_OF_A_SCHEMA = ("parameters", "input_schema", "inputSchema", "schema")


class Call(Called):
    type: JsonText = ""
    function: Called | None = None
    custom: Called | None = None

    def call(self) -> ToolCall:
        inner = self.function or self.custom
        return replace(inner.call(), id=self.id or self.call_id) if inner else super().call()


class Turn(Object):
    role: Annotated[str, Field(min_length=1)]
    content: Content = []
    refusal: JsonText = ""
    reasoning: JsonText = ""
    reasoning_content: JsonText = ""
    tool_calls: List[Call] = []
    function_call: Called | None = None
    tool_call_id: JsonText = ""
    name: JsonText = ""
    prefix: bool = False  # on the last message, DeepSeek's and Mistral's way to have it continued

    @model_validator(mode="wrap")
    @classmethod
    def _needs_content(cls, given: Any, validate: Any) -> Self:
        """A message whose text is under another name would otherwise vanish."""
        if isinstance(given, dict) and given.get("role") and not given.get("content"):
            if other := next((name for name in _OTHER_NAMES_OF_CONTENT if given.get(name)), None):
                raise ValueError(f"has no content, and its {other} is not read in place of that")
            if given["role"] in ("user", "system", "developer") and "content" not in given:
                raise ValueError("has no content")
        turn: Self = validate(given)
        return turn

    def messages(self) -> list[Message]:
        """Each result among its parts is a message of its own, and comes first."""
        results = results_of(self.content)
        is_assistant = self.role == "assistant"
        others = [part for part in self.content if part.type != "tool_result"]
        # A client that has its calls in two forms sends the same ones in each.
        calls = [each.call() for each in self.tool_calls or filter(None, [self.function_call])]
        own = Message(
            role=self.role,
            content=(text_of(others) if is_assistant else all_words(others)) or self.refusal,
            reasoning=self.reasoning or self.reasoning_content or thought_of(others) * is_assistant,
            tool_calls=calls or calls_of(others) * is_assistant,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
        return [*results, own] if own.content or own.tool_calls or own.reasoning or not results else results


def messages_of(turns: list[Turn]) -> list[Message]:
    return [message for turn in turns for message in turn.messages()]


class Described(Object):
    """A tool, whose schema each API keeps under its own name."""

    name: str
    description: str = ""
    strict: bool = False

    @classmethod
    def objection(cls, name: str, value: object) -> str | None:
        if value and name in _NAMES_OF_A_SCHEMA:
            (own,) = cls.model_fields.keys() & _NAMES_OF_A_SCHEMA
            return f"is not supported on this route; did you mean {own}?"
        return None


class Function(Described):
    parameters: JsonObject = {}

    def tool(self) -> Tool:
        schema = json.dumps(self.parameters)
        return Tool(name=self.name, description=self.description, parameters=schema, strict=self.strict)
