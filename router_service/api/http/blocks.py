"""Cuts an answer into blocks of thought, text and calls, for the APIs whose replies are lists of those."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

from kvrelay_core.api import Delta, TokenLogprobs, ToolCall
from router_service.api.http.endpoints import encode_event, routed_experts_field
from router_service.api.http.errors import Problem
from router_service.api.http.objects import JsonObject
from router_service.api.http.options import GenerationBody
from router_service.request.answer import Answer

Kind: TypeAlias = Literal["thought", "text", "call"]
Events: TypeAlias = Iterator[JsonObject]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall  # a call's id and name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A whole reply is made by the same steps as a stream, so the two can't differ."""

    def __init__(self, body: GenerationBody, answer: Answer) -> None:
        self.answer = answer
        self.num_thought_tokens = 0
        self._shows_token_ids = body.return_token_ids
        self._token_ids: list[int] = []
        self._routed_experts = b""
        self._block: Block | None = None
        self._held_logprobs: list[TokenLogprobs] = []  # of tokens that have added no text yet

    @abstractmethod
    def start(self) -> Events: ...

    @abstractmethod
    def open(self, block: Block) -> Events: ...

    @abstractmethod
    def add(self, block: Block, piece: str, logprobs: Sequence[TokenLogprobs]) -> Events: ...

    @abstractmethod
    def close(self, block: Block, *, is_cut: bool) -> Events: ...

    @abstractmethod
    def finish(self, last: Delta) -> Events: ...

    @abstractmethod
    def fail(self, problem: Problem) -> Events: ...

    @abstractmethod
    def reply(self) -> JsonObject:
        """The reply as it stands."""

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> JsonObject:
        for delta in deltas[0]:
            deque(self._events(delta), maxlen=0)
        return self.reply()

    def event(self, number: int, delta: Delta) -> bytes:
        return self.encode(self._events(delta))

    def last_events(self, problem: Problem | None) -> bytes:
        return self.encode(self.fail(problem)) if problem else b""

    def encode(self, events: Iterable[JsonObject]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (each["type"].encode(), encode_event(each)) for each in events
        )

    def extras(self) -> JsonObject:
        """kvrelay's own fields of a finished reply."""
        extras: JsonObject = {"kvrelay": asdict(self.answer.trace())}
        if self._shows_token_ids:
            extras |= {"prompt_token_ids": self.answer.request.token_ids, "token_ids": self._token_ids}
        return extras | routed_experts_field(self._routed_experts)

    def _events(self, delta: Delta) -> Events:
        if not self._token_ids:
            yield from self.start()
        self._token_ids += delta.token_ids
        self._held_logprobs += delta.logprobs
        if delta.reasoning:
            self.num_thought_tokens = len(self._token_ids)
        for kind, piece, call in _pieces(delta):
            if not self._block or self._block.kind != kind or call.id:
                yield from self._next_block(kind, call)
            if piece and self._block:
                logprobs, self._held_logprobs = self._held_logprobs, []
                self._block.pieces.append(piece)
                yield from self.add(self._block, piece, logprobs)
        if delta.finish_reason:
            self._routed_experts = delta.routed_experts
            if not self._block:  # clients count on one
                yield from self._next_block("text", ToolCall())
            assert self._block
            yield from self.close(self._block, is_cut=delta.finish_reason == "length")
            yield from self.finish(delta)

    def _next_block(self, kind: Kind, call: ToolCall) -> Events:
        if self._block:
            yield from self.close(self._block, is_cut=False)
        self._block = Block(kind, self._block.index + 1 if self._block else 0, call)
        yield from self.open(self._block)


def _pieces(delta: Delta) -> Iterator[tuple[Kind, str, ToolCall]]:
    """The rest of an earlier call comes first, because its block is the open one."""
    yield from (("call", call.arguments, call) for call in delta.tool_calls if not call.id)
    if delta.reasoning:
        yield "thought", delta.reasoning, ToolCall()
    if delta.text:
        yield "text", delta.text, ToolCall()
    yield from (("call", call.arguments, call) for call in delta.tool_calls if call.id)
