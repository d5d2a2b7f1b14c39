"""Turns an OpenAI body into the router's prompts and sampling, and its errors back into the body's words."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from kvrelay_core.api import Chat, Message, Sampling, Tool, ToolCall
from kvrelay_core.errors import InvalidRequestError
from router_service.api.openai.bodies import Body, BodyError, ChatBody, CompletionBody
from router_service.request.served_model import Prompt, ServedModel

_MAX_CHOICES = 1024  # over all the prompts of one body


def prompts(body: ChatBody | CompletionBody, model: ServedModel) -> list[Prompt]:
    return [_chat(body, model)] if isinstance(body, ChatBody) else body.prompt


def num_prompts(body: CompletionBody) -> int:
    if (count := len(body.prompt) * max(body.n or 1, 1)) > _MAX_CHOICES and len(body.prompt) > 1:
        raise BodyError("prompt", f"prompt and n ask for {count} choices; the limit is {_MAX_CHOICES}")
    return len(body.prompt)


def sampling(body: ChatBody | CompletionBody) -> Sampling:
    values = {
        each.name: getattr(body, each.name) for each in fields(Sampling) if each.name in Body.model_fields
    }
    if body.top_k == -1:  # vLLM's word for off
        values["top_k"] = 0
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise BodyError("top_logprobs", "top_logprobs needs logprobs to be true")
        values["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    else:
        values["logprobs"] = body.logprobs
        if body.echo and body.logprobs is not None and (body.prompt_logprobs or 0) >= 0:
            values["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        if is_echo_only(body):
            values["max_tokens"] = 1  # the reply leaves it out
    structures = _structures(body)
    if len(structures) > 1:
        first, second, *_ = structures
        raise BodyError(second, f"{first} and {second} are both set; an answer can match one")
    return Sampling(**values, **dict(structures.values()))


def is_echo_only(body: CompletionBody) -> bool:
    """Evaluation harnesses score a text this way."""
    return (
        body.echo
        and (body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens) == 0
    )


@contextlib.contextmanager
def in_its_words(body: ChatBody | CompletionBody) -> Iterator[None]:
    """Rename the gRPC field that starts a router's error to the body's own field."""
    try:
        yield
    except BodyError:
        raise
    except InvalidRequestError as error:
        names = {ours: theirs for theirs, (ours, _) in _structures(body).items()}
        names |= {"template_kwargs": "chat_template_kwargs", "tool_name": "tool_choice"}
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if isinstance(body, ChatBody):
            names["logprobs"] = "top_logprobs"
        word = re.split(r"\W", str(error))[0]
        param = names.get(word, word)
        message = param + str(error).removeprefix(word)
        if isinstance(body, ChatBody) and word == "prompt":
            param = "messages"
        raise BodyError(
            param if param.partition(".")[0] in type(body).model_fields else "", message
        ) from error


def _structures(body: Body) -> dict[str, tuple[str, Any]]:
    """Each field that constrains the answer, with its name and value in `Sampling`."""
    given, wanted = body.structured_outputs, body.response_format
    found: dict[str, tuple[str, Any]] = {
        "structured_outputs.json": ("json_schema", given.json_schema),
        "structured_outputs.json_object": ("json_object", given.json_object or None),
        "structured_outputs.regex": ("regex", given.regex),
        "structured_outputs.choice": ("choice", given.choice),
        "guided_json": ("json_schema", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice),
    }
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise BodyError(
            "response_format", "response_format takes json_schema if, and only if, that is its type"
        )
    if wanted and wanted.json_schema:
        found["response_format"] = ("json_schema", json.dumps(wanted.json_schema.value))
    elif wanted and wanted.type == "json_object":
        found["response_format"] = ("json_object", True)
    return {name: structure for name, structure in found.items() if structure[1] is not None}


def _chat(body: ChatBody, model: ServedModel) -> Chat:
    variables = body.chat_template_kwargs
    if body.reasoning_effort is not None:
        if not model.dialect.takes_reasoning_effort:
            raise BodyError(
                "reasoning_effort", "reasoning_effort is not supported by this model's chat template"
            )
        variables = {"reasoning_effort": body.reasoning_effort} | variables
    messages = [
        Message(
            role="system" if message.role == "developer" else message.role,
            content=message.content or "",
            reasoning=message.reasoning or message.reasoning_content,
            tool_calls=[
                ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in message.tool_calls
            ],
            tool_call_id=message.tool_call_id,
            name=message.name,
        )
        for message in body.messages
    ]
    tools = [
        Tool(
            name=each.name,
            description=each.description,
            parameters=json.dumps(each.parameters),
            strict=each.strict,
        )
        for each in (tool.function for tool in body.tools)
    ]
    return Chat(
        messages=messages,
        tools=tools,
        tool_choice=body.tool_choice.mode,
        tool_name=body.tool_choice.name,
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=json.dumps(variables),
    )
