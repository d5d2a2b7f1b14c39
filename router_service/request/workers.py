"""Parses and tokenizes requests off the event loop, and keeps large ones from crowding out the rest."""

import asyncio
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvrelay_core.api import Chat, Sampling

_LARGE = 1 << 16  # bytes, characters or tokens
_TINY = 1 << 12  # bytes

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(4, "small"), ThreadPoolExecutor(2, "large")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future((self._large if size > _LARGE else self._small).submit(work))

    async def read(self, data: bytes, parse: Callable[[bytes], T]) -> T:
        """Parse a tiny body on the event loop, which is quicker than handing it to a thread."""
        return await self.run(len(data), lambda: parse(data)) if len(data) > _TINY else parse(data)


def size_of(value: Sized | Chat | Sampling) -> int:
    """A rough size, in characters or entries, by which `Workers.run` chooses a pool."""
    if isinstance(value, Chat):
        messages = (
            32
            + len(each.content)
            + len(each.reasoning)
            + sum(len(call.arguments) for call in each.tool_calls)
            for each in value.messages
        )
        tools = (len(each.description) + len(each.parameters) for each in value.tools)
        return sum(messages) + sum(tools) + len(value.template_kwargs or "")
    if isinstance(value, Sampling):
        return sum(len(each) for each in vars(value).values() if isinstance(each, Sized))
    return len(value)
