"""Writes an answer as a response object, or as the events that build one, and stores it."""

import itertools
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pydantic_core

from kvrelay_core.api import Delta, Message, TokenLogprobs
from kvrelay_core.tokenizer import Tokenizer
from router_service.api.http.blocks import Block, BlockWriter, Events
from router_service.api.http.errors import Problem
from router_service.api.http.objects import JsonObject
from router_service.api.openai import logprobs as forms
from router_service.api.responses.requests import ResponsesBody, join_turns
from router_service.api.responses.store import Store, Stored
from router_service.request.answer import Answer

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}


@dataclass(frozen=True)
class _Part:
    """A place in an item that its text streams into."""

    field: str  # the item's list that holds it
    type: str
    part_events: str
    text_events: str


_TEXT = _Part("content", "output_text", "response.content_part", "response.output_text")
_THOUGHT = _Part("content", "reasoning_text", "response.content_part", "response.reasoning_text")
_SUMMARY = _Part(
    "summary", "summary_text", "response.reasoning_summary_part", "response.reasoning_summary_text"
)


@dataclass(frozen=True)
class Context:
    model: str
    tokenizer: Tokenizer
    store: Store
    conversation: list[Message]


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, answer: Answer, context: Context) -> None:
        super().__init__(body, answer)
        self._body, self._context = body, context
        # Whoever has an id can read what is stored under it, so ids are random.
        self._response = {"id": _new_id("resp"), "model": context.model, **_opening_fields(body, answer)}
        self._output: list[JsonObject] = []
        self._said: dict[str, Message] = {}  # by item id
        self._item_id = ""
        self._logprobs: list[JsonObject] = []  # the open item's
        self._sequence_numbers = itertools.count()
        # Many clients show only summaries, so one that asks for a summary gets the thought as that too.
        self._parts = {
            "thought": [_THOUGHT, _SUMMARY] if body.reasoning.summary else [_THOUGHT],
            "text": [_TEXT],
        }

    def reply(self) -> JsonObject:
        return self._response | {"output": self._output}

    def encode(self, events: Iterable[JsonObject]) -> bytes:
        return super().encode(event | {"sequence_number": next(self._sequence_numbers)} for event in events)

    def start(self) -> Events:
        yield {"type": "response.created", "response": self.reply()}
        yield {"type": "response.in_progress", "response": self.reply()}

    def open(self, block: Block) -> Events:
        self._item_id, self._logprobs = _new_id(_ID_PREFIXES[block.kind]), []
        yield _item_event("added", block, self._item(block, "in_progress"))
        for part in self._parts.get(block.kind, ()):
            yield self._event(f"{part.part_events}.added", block, part, part=self._part(part, ""))

    def add(self, block: Block, piece: str, logprobs: Sequence[TokenLogprobs]) -> Events:
        if block.kind == "call":
            yield self._event("response.function_call_arguments.delta", block, None, delta=piece)
        described = forms.for_chat(self._context.tokenizer, logprobs)["content"] if logprobs else []
        self._logprobs += described
        for part in self._parts.get(block.kind, ()):
            scores = {"logprobs": described} if part is _TEXT else {}
            yield self._event(f"{part.text_events}.delta", block, part, delta=piece, **scores)

    def close(self, block: Block, *, is_cut: bool) -> Events:
        item, text = self._item(block, "incomplete" if is_cut else "completed"), block.text
        if block.kind == "call":
            yield self._event(
                "response.function_call_arguments.done", block, None, name=item["name"], arguments=text
            )
        for part in self._parts.get(block.kind, ()):
            item[part.field] = [self._part(part, text)]
            scores = {"logprobs": self._logprobs} if part is _TEXT else {}
            yield self._event(f"{part.text_events}.done", block, part, text=text, **scores)
            yield self._event(f"{part.part_events}.done", block, part, part=item[part.field][0])
        self._output.append(item)
        self._said[self._item_id] = _as_message(block)
        yield _item_event("done", block, item)

    def finish(self, last: Delta) -> Events:
        if last.finish_reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response |= {"usage": self._usage(), **self.extras()}
        if self._body.store:  # before the last event, which the next request may follow at once
            self._store()
        yield {"type": f"response.{self._response['status']}", "response": self.reply()}

    def fail(self, problem: Problem) -> Events:
        error = {
            "code": "server_error" if problem.status >= 500 else "invalid_prompt",
            "message": problem.message,
        }
        self._response |= {"status": "failed", "error": error}
        # Clients raise an error only for an event that has it as an object.
        yield {"type": "error", **error, "param": problem.param, "error": error | {"type": error["code"]}}
        yield {"type": "response.failed", "response": self.reply()}

    def _store(self) -> None:
        conversation = [*self._context.conversation, *join_turns(self._said.values())]
        whole = Stored(conversation, pydantic_core.to_json(self.reply()), list(self._said))
        items = {item_id: Stored([message]) for item_id, message in self._said.items()}
        self._context.store.add(items | {self._response["id"]: whole})

    def _event(self, kind: str, block: Block, place: _Part | None, **fields: object) -> JsonObject:
        index = {f"{place.field}_index": 0} if place else {}
        return {"type": kind, "item_id": self._item_id, "output_index": block.index, **index, **fields}

    def _item(self, block: Block, status: str) -> JsonObject:
        """Its lists of parts are empty."""
        head = {"id": self._item_id, "status": status}
        if block.kind == "thought":
            return head | {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return head | {"type": "message", "role": "assistant", "content": []}
        call = block.call
        if namespace := next((each.namespace for each in self._body.tools if each.name == call.name), None):
            head["namespace"] = namespace
        return head | {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": block.text,
        }

    def _part(self, part: _Part, text: str) -> JsonObject:
        others = {"annotations": [], "logprobs": self._logprobs} if part is _TEXT else {}
        return {"type": part.type, "text": text, **others}

    def _usage(self) -> JsonObject:
        usage = self.answer.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.num_thought_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _item_event(stage: str, block: Block, item: JsonObject) -> JsonObject:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}


def _as_message(block: Block) -> Message:
    if block.kind == "call":
        return Message(role="assistant", tool_calls=[replace(block.call, arguments=block.text)])
    if block.kind == "thought":
        return Message(role="assistant", reasoning=block.text)
    return Message(role="assistant", content=block.text)


def _opening_fields(body: ResponsesBody, answer: Answer) -> JsonObject:
    """A response repeats the settings of its request."""
    repeated = {
        "instructions",
        "max_output_tokens",
        "metadata",
        "parallel_tool_calls",
        "previous_response_id",
    }
    return body.model_dump(include=repeated | {"store", "tools", "top_logprobs"}) | {
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": body.reasoning.summary},
        "temperature": answer.request.params.temperature,
        "top_p": answer.request.params.top_p,
        "text": {"format": _text_format(body)},
        "tool_choice": _tool_choice(body),
        "truncation": "disabled",
    }


def _text_format(body: ResponsesBody) -> JsonObject:
    wanted = body.text.format
    named = wanted.json_schema or wanted
    if named.value is None:
        return {"type": wanted.type}
    return {"type": "json_schema", "name": named.name, "schema": named.value, "strict": named.strict}


def _tool_choice(body: ResponsesBody) -> object:
    choice = body.tool_choice
    if choice.allowed:
        tools = [{"type": "function", "name": name} for name in choice.allowed]
        return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
    return {"type": "function", "name": choice.name} if choice.name else choice.mode or "auto"
