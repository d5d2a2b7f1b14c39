"""The body of a Responses request, and what it means in the router's terms."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator

from kvrelay_core.api import Chat, Message, Sampling, ToolCall
from router_service.api.http.objects import BodyError, JsonObject, JsonText, List, Object, Whole
from router_service.api.http.options import GenerationBody
from router_service.api.http.parts import Content, all_words
from router_service.api.http.turns import Function, Turn
from router_service.api.openai.bodies import AnyToolChoice, Reasoning, ResponseFormat, ToolChoice
from router_service.api.openai.requests import structure, template_kwargs
from router_service.api.responses.store import Store
from router_service.request.served_model import check_messages

# The body's own names for the router's fields.
NAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "json_schema": "text.format",
    "json_object": "text.format",
    "tool_name": "tool_choice",
    "allowed_tools": "tool_choice",
    "template_kwargs": "chat_template_kwargs",
    "reasoning_effort": "reasoning.effort",
}


class Item(Turn):
    """It has the fields of every type of item."""

    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "item_reference",
        ]
        | None
    ) = None
    role: str = ""
    id: JsonText = ""
    summary: Content = []
    call_id: JsonText = ""
    arguments: JsonText = ""
    input: JsonText = ""
    output: Content = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (bool(self.id) and not (self.type or self.role))

    def messages(self) -> list[Message]:
        match self.type:
            case "reasoning":
                thought = all_words(self.content or self.summary)
                return [Message(role="assistant", reasoning=thought)] if thought else []
            case "function_call" | "custom_tool_call":
                call = ToolCall(id=self.call_id, name=self.name, arguments=self.arguments or self.input)
                return [Message(role="assistant", tool_calls=[call])]
            case "function_call_output" | "custom_tool_call_output":
                return [Message(role="tool", content=all_words(self.output), tool_call_id=self.call_id)]
        return super().messages()


class _ToolType(Object):
    type: Literal["function"] = "function"


class Tool(Function, _ToolType):
    """Its type is checked first, since a tool of another type has no name."""

    namespace: str | None = None


def _tools(given: object) -> object:
    """A namespace only groups functions."""
    tools = []
    for tool in given if isinstance(given, list) else ():
        match tool:
            case {"type": "namespace", "name": name, "tools": list(grouped)}:
                tools += [each | {"namespace": name} if isinstance(each, dict) else each for each in grouped]
            case _:
                tools.append(tool)
    return tools or given


class Text(Object):
    format: ResponseFormat = ResponseFormat(type="text")


def _items(given: object) -> object:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return list(map(_with_hosted_call_as_text, given)) if isinstance(given, list) else given


def _with_hosted_call_as_text(item: object) -> object:
    """A history from OpenAI may have the calls and outputs of its own tools, such as web_search_call."""
    kind = str(item.get("type")) if isinstance(item, dict) else ""
    if kind.startswith(("function_", "custom_tool_")) or not kind.endswith(("_call", "_output")):
        return item
    return {
        "role": "assistant" if kind.endswith("_call") else "tool",
        "content": json.dumps(item, ensure_ascii=False),
    }


class ResponsesBody(GenerationBody):
    input: Annotated[List[Item], BeforeValidator(_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: JsonObject = {}
    max_output_tokens: Whole | None = None
    tools: Annotated[List[Tool], BeforeValidator(_tools)] = []
    tool_choice: AnyToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: List[str] = []
    top_logprobs: Whole | None = None
    chat_template_kwargs: JsonObject = {}


def conversation(body: ResponsesBody, store: Store) -> list[Message]:
    """All but the instructions, which a later request doesn't inherit."""
    previous = body.previous_response_id
    messages = [*store.response(previous, "previous_response_id").messages] if previous else []
    for index, item in enumerate(body.input):
        if item.is_reference:
            messages += store.item(item.id, f"input[{index}].id").messages
        elif item.type in (None, "message") and not item.role:
            raise BodyError(f"input[{index}].role", f"input[{index}].role is required")
        else:
            messages += item.messages()
    check_messages(messages)
    return join_turns(messages)


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """An assistant's thought, text and calls are an item each, and one message together."""
    turns: list[list[Message]] = []
    has_calls = False  # of the last turn
    for message in messages:
        last = turns[-1][-1] if turns else Message(role="")
        goes_on = has_calls or message.tool_calls or (last.reasoning and not last.content)
        if not (last.role == message.role == "assistant" and goes_on):
            turns.append([])
            has_calls = False
        turns[-1].append(message)
        has_calls |= bool(message.tool_calls)
    return [turn[0] if len(turn) == 1 else _as_one(turn) for turn in turns]


def _as_one(turn: list[Message]) -> Message:
    return Message(
        role="assistant",
        content="\n".join(each.content for each in turn if each.content),
        reasoning="\n".join(each.reasoning for each in turn if each.reasoning),
        tool_calls=[call for each in turn for call in each.tool_calls],
    )


def chat(body: ResponsesBody, messages: list[Message]) -> Chat:
    if not (messages or body.instructions):
        raise BodyError("input", "input is empty; it needs text, or at least 1 item")
    return Chat(
        messages=[Message(role="system", content=body.instructions), *messages]
        if body.instructions
        else messages,
        tools=[each.tool() for each in body.tools],
        tool_choice=body.tool_choice.mode,
        tool_name=body.tool_choice.name,
        allowed_tools=body.tool_choice.allowed,
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=template_kwargs(body.reasoning, body.chat_template_kwargs),
    )


def sampling(body: ResponsesBody) -> Sampling:
    has_logprobs = "message.output_text.logprobs" in body.include or body.top_logprobs
    return body.sampling(
        max_tokens=body.max_output_tokens,
        logprobs=(body.top_logprobs or 0) if has_logprobs else None,
        **structure("text.format", body.text.format),
    )
