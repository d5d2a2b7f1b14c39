"""Turns a chat or completion body into the router's prompts and sampling."""

import json
from typing import Any

from kvrelay_core.api import Chat, Sampling
from router_service.api.http.objects import BodyError, JsonObject
from router_service.api.http.turns import messages_of
from router_service.api.openai.bodies import (
    Body,
    ChatBody,
    ChatFields,
    CompletionBody,
    Reasoning,
    ResponseFormat,
    ToolChoice,
)
from router_service.request.served_model import Prompt

_MAX_CHOICES = 1024  # over all the prompts of one body
_NO_LIMIT = -1  # llama.cpp's clients send it as max_tokens


def prompts(body: ChatBody | CompletionBody) -> list[Prompt]:
    if isinstance(body, ChatBody):
        return [chat(body)]
    if (count := len(body.prompt) * max(body.n or 1, 1)) > _MAX_CHOICES and len(body.prompt) > 1:
        raise BodyError("prompt", f"prompt and n ask for {count} choices; the limit is {_MAX_CHOICES}")
    return body.prompt


def chat(body: ChatFields) -> Chat:
    if body.tools and body.functions:
        raise BodyError("functions", "functions is the older form of tools; send one of the two")
    choice = body.tool_choice or body.function_call or ToolChoice()
    switches = (body.enable_thinking, body.think, body.thinking, body.reasoning.enabled)
    reasoning = Reasoning(
        effort=body.reasoning_effort or body.reasoning.effort,
        enabled=next((each for each in switches if each is not None), None),
    )
    return Chat(
        messages=messages_of(body.messages),
        tools=[each.tool() for each in body.functions or [tool.function for tool in body.tools]],
        tool_choice=choice.mode,
        tool_name=choice.name,
        allowed_tools=choice.allowed,
        parallel_tool_calls=False if body.functions else body.parallel_tool_calls,
        template_kwargs=template_kwargs(reasoning, body.chat_template_kwargs),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message or any(turn.prefix for turn in body.messages[-1:]),
    )


def template_kwargs(reasoning: Reasoning, variables: JsonObject) -> str:
    implied = {"reasoning_effort": reasoning.effort, "enable_thinking": reasoning.enabled}
    return json.dumps({name: value for name, value in implied.items() if value is not None} | variables)


def sampling(body: ChatBody | CompletionBody) -> Sampling:
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    values: dict[str, Any] = {"max_tokens": None if limit == _NO_LIMIT else limit, "n": body.n}
    values["prompt_logprobs"] = body.prompt_logprobs
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise BodyError("top_logprobs", "top_logprobs needs logprobs to be true")
        values["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    else:
        values["logprobs"] = body.logprobs
        if body.echo and (body.logprobs is not None or limit == 0) and (body.prompt_logprobs or 0) >= 0:
            values["prompt_logprobs"] = max(body.logprobs or 0, body.prompt_logprobs or 0)
    structures = _structures(body)
    if len(structures) > 1:
        first, second, *_ = structures
        raise BodyError(second, f"{first} and {second} are both set; an answer can match one")
    return body.sampling(**values, **next(iter(structures.values()), {}))


def names(body: ChatBody | CompletionBody) -> dict[str, str]:
    """The body's own names for the router's fields."""
    found = {ours: theirs for theirs, values in _structures(body).items() for ours in values}
    if body.max_completion_tokens is not None:
        found["max_tokens"] = "max_completion_tokens"
    return found | chat_names(body) | {"logprobs": "top_logprobs"} if isinstance(body, ChatBody) else found


def chat_names(body: ChatFields) -> dict[str, str]:
    choice = "function_call" if body.function_call else "tool_choice"
    found = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}
    found |= {"tool_name": choice, "allowed_tools": choice}
    return found | {"tools": "functions"} if body.functions else found


def structure(field: str, wanted: ResponseFormat | None) -> dict[str, Any]:
    """The fields of `Sampling` that a response format stands for."""
    if not wanted:
        return {}
    named = wanted.json_schema or wanted
    if named.value is None and wanted.type != "json_schema":
        return {"json_object": True} if wanted.type == "json_object" else {}
    if named.value is None or wanted.type == "text":
        raise BodyError(field, f"{field} takes json_schema as its type with a schema, or neither")
    return {"json_schema": json.dumps(named.value), "strict": named.strict or wanted.strict}


def _structures(body: Body) -> dict[str, dict[str, Any]]:
    """Each field that constrains the answer, with what it stands for in `Sampling`."""
    given = body.structured_outputs
    found: dict[str, dict[str, Any]] = {
        "structured_outputs.json": {"json_schema": given.json_schema},
        "structured_outputs.json_object": {"json_object": given.json_object or None},
        "structured_outputs.regex": {"regex": given.regex},
        "structured_outputs.choice": {"choice": given.choice},
        "guided_json": {"json_schema": body.guided_json},
        "guided_regex": {"regex": body.guided_regex},
        "guided_choice": {"choice": body.guided_choice},
        "response_format": structure("response_format", body.response_format),
    }
    return {name: values for name, values in found.items() if values and None not in values.values()}
