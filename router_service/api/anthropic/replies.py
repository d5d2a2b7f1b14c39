"""Writes an answer as Anthropic's message, or as the events that build one."""

from collections.abc import Sequence

import pydantic_core

from kvrelay_core.api import Delta, TokenLogprobs
from router_service.api.anthropic.requests import MessagesBody
from router_service.api.http.blocks import Block, BlockWriter, Events
from router_service.api.http.errors import Problem
from router_service.api.http.objects import JsonObject
from router_service.request.answer import Answer

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Clients send a thought back only if it has a signature. Nothing checks it.
_SIGNATURE = "kvrelay"


def error_body(problem: Problem) -> JsonObject:
    kind = _ERROR_TYPES.get(problem.status, "invalid_request_error")
    error: JsonObject = {"type": kind, "message": problem.message, "param": problem.param}
    if problem.param == "thread":  # the SDK's tool runner then sends whole conversations
        error["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": error}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, answer: Answer, model: str) -> None:
        super().__init__(body, answer)
        self._head = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "model": model}
        self._content: list[JsonObject] = []
        self._ending: JsonObject = {"stop_reason": None, "stop_sequence": None}

    def reply(self) -> JsonObject:
        return self._message() | self.extras()

    def start(self) -> Events:
        yield {"type": "message_start", "message": self._message()}

    def open(self, block: Block) -> Events:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def add(self, block: Block, piece: str, logprobs: Sequence[TokenLogprobs]) -> Events:
        yield _delta(block, *_DELTAS[block.kind], piece)

    def close(self, block: Block, *, is_cut: bool) -> Events:
        self._content.append(_content(block))
        if block.kind == "thought":
            self._content[-1]["signature"] = _SIGNATURE
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self, last: Delta) -> Events:
        reason = "stop_sequence" if last.matched_stop else _STOP_REASONS[str(last.finish_reason)]
        self._ending = {"stop_reason": reason, "stop_sequence": last.matched_stop}
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage(), **self.extras()}
        yield {"type": "message_stop"}

    def fail(self, problem: Problem) -> Events:
        yield error_body(problem)

    def _message(self) -> JsonObject:
        return self._head | {"content": self._content, **self._ending, "usage": self._usage()}

    def _usage(self) -> JsonObject:
        """Anthropic's input_tokens leaves out the cached ones."""
        usage = self.answer.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _delta(block: Block, kind: str, field: str, piece: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}


def _content(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}


def _input(arguments: str) -> object:
    """A call that was cut short has the arguments that it finished."""
    try:
        return pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:  # it has none, or a model has nested them deeper than a parser goes
        return {}
