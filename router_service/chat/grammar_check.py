"""Compiles a request's grammar before any pod sees it, so that an error can name the part that is wrong."""

from functools import partial

from kvrelay_core.grammar_processes.pool import GrammarPool
from router_service.chat import lark


class GrammarChecker:
    def __init__(self) -> None:
        self._pool = GrammarPool(lark.Checker)

    async def check(self, field: str, parts: dict[str, str]) -> None:
        """Takes a reply format's field and its parts. Cancelling it stops the compiler."""
        if parts:
            length = sum(map(len, parts.values()))
            async with self._pool.start(field, length, partial(lark.Checker.check, parts=parts)):
                pass
