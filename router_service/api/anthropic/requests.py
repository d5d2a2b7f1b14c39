"""The body of a Messages request, and what it means in the router's terms."""

import json
from typing import Any, Literal

from pydantic import Field

from kvrelay_core import api
from router_service.api.http.objects import BodyError, JsonObject, List, Object, Options, Whole
from router_service.api.http.options import GenerationBody, Strings
from router_service.api.http.parts import Content, all_words
from router_service.api.http.turns import Described, Turn, messages_of

# The body's own names for the router's fields. One message of a body may be several of the router's.
NAMES = {
    "prompt": "messages",
    "messages": "messages",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
    "tool_name": "tool_choice",
    "template_kwargs": "chat_template_kwargs",
    "reasoning_effort": "output_config.effort",
}


class Tool(Described):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or only its models know them
    input_schema: JsonObject = {}
    input_examples: List[Any] = []

    def tool(self) -> api.Tool:
        examples = (f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples)
        return api.Tool(
            name=self.name,
            description="\n".join(filter(None, [self.description, *examples])),
            parameters=json.dumps(self.input_schema),
            strict=self.strict,
        )


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"


class OutputFormat(Options):
    type: Literal["json_schema"]
    value: JsonObject = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody):
    messages: List[Turn]
    system: Content = []
    max_tokens: Whole | None = None
    stop_sequences: Strings = []
    tools: List[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: JsonObject = {}


def chat(body: MessagesBody) -> api.Chat:
    system, messages, choice = all_words(body.system), messages_of(body.messages), body.tool_choice
    if not messages:
        raise BodyError("messages", "messages is empty; it needs at least 1 message")
    if choice.type == "tool" and choice.name is None:
        raise BodyError("tool_choice.name", "tool_choice.name is required")
    is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
    if is_prefill and len(messages) > 1 and not (messages[-1].content or messages[-1].reasoning):
        messages, is_prefill = messages[:-1], False
    return api.Chat(
        messages=[api.Message(role="system", content=system), *messages] if system else messages,
        tools=[each.tool() for each in body.tools],
        tool_choice="required" if choice.type in ("any", "tool") else choice.type,
        tool_name=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        template_kwargs=json.dumps(_thinking_variables(body) | body.chat_template_kwargs),
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
    )


def sampling(body: MessagesBody) -> api.Sampling:
    wanted = body.output_config.format or body.output_format
    return body.sampling(
        max_tokens=body.max_tokens,
        stop=body.stop_sequences + body.stop,
        json_schema=json.dumps(wanted.value) if wanted else None,
    )


def _thinking_variables(body: MessagesBody) -> JsonObject:
    if body.thinking and body.thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    effort = {"reasoning_effort": body.output_config.effort} if body.output_config.effort else {}
    return effort | {"enable_thinking": True} if body.thinking else effort
