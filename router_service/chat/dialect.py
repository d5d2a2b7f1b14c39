"""Learns from a chat template how its model thinks and calls tools, and turns a chat into its prompt."""

import json
from collections.abc import Sequence
from typing import Any

from kvrelay_core.api import Chat, Message, Tool, ToolCall
from kvrelay_core.errors import InvalidRequestError
from router_service.chat.call_formats import CallFormat, LlamaJson, QwenJson, QwenXml
from router_service.chat.reply_format import END_THINK, THINK, ReplyFormat, Thinking
from router_service.chat.template import ChatTemplate
from router_service.chat.tools import Function, json_object, read_tools

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Dialect:
    def __init__(self, template: ChatTemplate, python_tag: int | None) -> None:
        self._template = template
        self._calls: CallFormat | None = QwenJson()
        if "tools" in template.variables:
            self._calls = self._recognize([QwenJson(), QwenXml(), LlamaJson(python_tag)])

    def render(self, chat: Chat) -> tuple[str, ReplyFormat]:
        tools = read_tools(chat)
        if tools.shown and not self._calls:
            raise InvalidRequestError(
                "tools can't be used: the chat template writes calls in neither Qwen's nor Llama's format"
            )
        variables = json_object("template_kwargs", chat.template_kwargs or "{}")
        if reserved := [name for name in _RESERVED_VARIABLES if name in variables]:
            raise InvalidRequestError(f"template_kwargs can't set {reserved[0]}")
        messages, shown = _for_template(chat.messages), [function.for_template() for function in tools.shown]
        if "tools" not in self._template.variables:
            messages = _spell_out_tools(messages, tools.shown)
        text = self._template.render(messages, shown or None, variables)
        return text, ReplyFormat(None, self._thinking(text), self._calls if shown else None, tools)

    def _thinking(self, prompt: str) -> Thinking:
        ending = prompt[-64:].rstrip()
        if ending.endswith(THINK):
            return "begun"
        return "maybe" if END_THINK in self._template.source and not ending.endswith(END_THINK) else "never"

    def _recognize(self, formats: list[CallFormat]) -> CallFormat | None:
        """A template writes earlier calls the way that its model writes new ones."""
        call = ToolCall(id="abcdefghi", name="probe", arguments='{"key": "value"}')
        schema = '{"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}'
        messages = [Message(role="user", content="Go."), Message(role="assistant", tool_calls=[call])]
        messages.append(Message(role="tool", content="Done.", tool_call_id=call.id))
        chat = Chat(
            messages=messages, tools=[Tool(name=call.name, description="A probe.", parameters=schema)]
        )
        try:
            shown = [function.for_template() for function in read_tools(chat).shown]
            text = _without_spaces(self._template.render(_for_template(messages), shown, {}))
        except InvalidRequestError:
            return None
        written = ((each, each.write(call.name, json.loads(call.arguments))) for each in formats)
        return next((each for each, sample in written if _without_spaces(sample) in text), None)


def _for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Templates test whether a key is there, so empty ones are left out."""
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least 1 message")
    converted = []
    for index, message in enumerate(messages):
        if not message.role:
            raise InvalidRequestError(f"messages[{index}].role is empty; it is often 'user'")
        calls = []
        for number, call in enumerate(message.tool_calls):
            arguments = json_object(
                f"messages[{index}].tool_calls[{number}].arguments", call.arguments or "{}"
            )
            calls.append(
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
            )
        extras = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        extras = {key: value for key, value in extras.items() if value}
        converted.append({"role": message.role, "content": message.content, **extras})
    return converted


def _spell_out_tools(messages: list[dict[str, Any]], functions: Sequence[Function]) -> list[dict[str, Any]]:
    """A template that knows nothing of tools would drop them, so they go into the messages' text."""
    calls = QwenJson()
    for message in messages:
        written = [calls.write(**call["function"]) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *written]))
    if not functions:
        return messages
    lines = ["You can call these functions:"]
    lines += (json.dumps(function.for_template()["function"], ensure_ascii=False) for function in functions)
    lines += ["To call one, write:", calls.write("its name", {"a parameter": "its value"})]
    if messages[0]["role"] == "system":
        lines.insert(0, messages.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *messages]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
