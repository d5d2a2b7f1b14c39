"""Wakes the requests that have new outputs a few at a time, so that the event loop reads in between."""

import asyncio
from collections import deque

_PER_ITERATION = 1
# So many more for the time that an iteration took, so that other work on the loop can't slow the line much.
_PER_SECOND = 2000


class Wakeups:
    """gRPC hands over at most one of a pod's messages in each iteration of the event loop.

    If every request wrote its token in that iteration, a router that had fallen behind would still pay for a
    write per token, and never catch up. This way the next messages are read while requests wait for their
    turn, and each then writes all that it has. The loop is never idle while a request waits.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()

    def add(self, wakeup: asyncio.Future[None]) -> None:
        if not self._due:
            loop = wakeup.get_loop()
            loop.call_soon(self._wake_some, loop, loop.time())
        self._due.append(wakeup)

    def _wake_some(self, loop: asyncio.AbstractEventLoop, since: float) -> None:
        now = loop.time()
        for _ in range(min(len(self._due), _PER_ITERATION + int((now - since) * _PER_SECOND))):
            if not (wakeup := self._due.popleft()).cancelled():
                wakeup.set_result(None)
        if self._due:
            loop.call_soon(self._wake_some, loop, now)
