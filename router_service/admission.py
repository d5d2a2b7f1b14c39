"""Bounds the requests that a router has at once, and lets it finish them before it stops."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from kvrelay_core.errors import OverloadedError, UnavailableError


class Admission:
    def __init__(self, limit: Callable[[], int], retry_after_s: Callable[[], int]) -> None:
        self.num_requests = 0
        self.draining = False
        self._limit = limit
        self._retry_after_s = retry_after_s
        self._emptied = asyncio.Event()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Around a request, from before its body is read until its last byte is written."""
        if self.draining:
            raise UnavailableError("this router is shutting down")
        if self.num_requests >= (limit := self._limit()):
            message = f"the router has its limit of {limit} requests (--max-requests)"
            raise OverloadedError(message, self._retry_after_s())
        with self.hold_more(1):
            yield

    @contextlib.contextmanager
    def hold_more(self, count: int) -> Iterator[None]:
        """For the further prompts of a request that is in. They count against later requests."""
        self.num_requests += count
        try:
            yield
        finally:
            self.num_requests -= count
            if self.draining and not self.num_requests:
                self._emptied.set()

    async def drain(self) -> None:
        self.draining = True
        if self.num_requests:
            await self._emptied.wait()
