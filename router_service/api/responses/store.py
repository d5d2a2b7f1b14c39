"""Keeps recent responses in memory, so that a request can refer to one, or to one of its items."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cachetools

from kvrelay_core.api import Chat, Message
from router_service.api.http.objects import BodyError
from router_service.request.workers import size_of

_MAX_BYTES = 128 << 20
_BYTES_PER_CHARACTER = 4  # the most that Python takes
_BYTES_PER_OBJECT = 400  # for an entry, a message or a call, without its text


@dataclass(frozen=True)
class Stored:
    """A response has its whole conversation, so it outlives the responses that led to it."""

    messages: Sequence[Message]
    reply: bytes = b""  # a response's JSON
    item_ids: Sequence[str] = ()

    def size(self) -> int:
        calls = [call for message in self.messages for call in message.tool_calls]
        num_characters = size_of(Chat(messages=self.messages))
        num_characters += sum(
            len(each.role) + len(each.name) + len(each.tool_call_id) for each in self.messages
        )
        num_characters += sum(len(call.id) + len(call.name) for call in calls)
        num_objects = 1 + len(self.messages) + len(calls)
        return len(self.reply) + _BYTES_PER_CHARACTER * num_characters + _BYTES_PER_OBJECT * num_objects


class Store:
    """When it is full, what was used longest ago goes first. Safe to use from any thread."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries = cachetools.LRUCache[str, Stored](max_bytes, Stored.size)
        self._lock = threading.Lock()

    def add(self, entries: Mapping[str, Stored]) -> None:
        with self._lock:
            self._entries.update(
                {key: each for key, each in entries.items() if each.size() <= self._entries.maxsize}
            )

    def response(self, response_id: str, param: str) -> Stored:
        return self._find(response_id, param, is_response=True)

    def item(self, item_id: str, param: str) -> Stored:
        return self._find(item_id, param, is_response=False)

    def delete(self, response_id: str) -> None:
        stored = self.response(response_id, "")
        with self._lock:
            for key in (response_id, *stored.item_ids):
                self._entries.pop(key, None)

    def _find(self, key: str, param: str, *, is_response: bool) -> Stored:
        with self._lock:
            stored = self._entries.get(key)
        if stored and bool(stored.reply) == is_response:
            return stored
        message = (
            f"{param or 'the response'} {key[:100]!r} is not stored here. A router keeps only its own recent "
            "responses, until it restarts. Send the whole conversation as input"
        )
        if param == "previous_response_id":  # as OpenAI answers it
            raise BodyError(param, message, "previous_response_not_found")
        raise BodyError(param, message, status=404)
