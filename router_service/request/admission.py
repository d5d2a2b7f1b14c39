"""Bounds the requests that a router has at once, and lets it finish them before it stops."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kvrelay_core.errors import OverloadedError, UnavailableError


class Admission:
    def __init__(self, limit: Callable[[], int], retry_after_s: Callable[[], int]) -> None:
        self.num_requests = 0
        self.draining = False
        self._limit = limit
        self._retry_after_s = retry_after_s
        self._emptied = asyncio.Event()

    @contextlib.contextmanager
    def hold(self, *, is_straggler: bool) -> Iterator[None]:
        """Count a request, from before its body is read until its last byte is written.

        A straggler came on a connection from before the drain, which no load balancer could steer away.
        """
        if self.draining and not is_straggler:
            raise UnavailableError("this router is shutting down")
        with self._count(1, others=self.num_requests):
            yield

    def hold_more(self, count: int) -> AbstractContextManager[None]:
        """Count a request's further prompts. A lone request may pass the limit, or it could never run."""
        return self._count(count, others=self.num_requests - 1)

    @contextlib.contextmanager
    def _count(self, count: int, others: int) -> Iterator[None]:
        if count and others and self.num_requests + count > (limit := self._limit()):
            message = f"the router has its limit of {limit} requests (--max-requests)"
            raise OverloadedError(message, self._retry_after_s())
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
