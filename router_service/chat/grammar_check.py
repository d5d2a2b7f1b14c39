"""Compiles a request's grammar before any pod sees it, so that an error can name the part that is wrong."""

from collections import deque
from functools import partial

from kvrelay_core.grammar_processes.pool import GrammarPool
from router_service.chat import lark
from router_service.chat.reply_format import ReplyFormat
from router_service.request.workers import Workers

_NUM_REMEMBERED = 256


class GrammarChecker:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pool = GrammarPool(lark.Checker)
        self._passed = deque[int](maxlen=_NUM_REMEMBERED)  # hashes of the latest good grammars

    async def check(self, grammar: str, reply_format: ReplyFormat) -> None:
        """Cancelling it stops the compiler."""
        if hash(grammar) in self._passed:
            return
        if parts := await self._workers.run(len(grammar), reply_format.parts):
            check_parts = partial(lark.Checker.check, parts=parts)
            async with self._pool.start(reply_format.field, len(grammar), check_parts):
                self._passed.append(hash(grammar))
