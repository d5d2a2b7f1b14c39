"""Runs a grammar compiler where it can neither hold up the event loop nor overflow its stack."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# llguidance recurses along a schema's $refs, and a chain of a few thousand would end the process on a
# usual stack. This one holds the longest chain that fits in a grammar, and is touched only as it is used.
MAX_GRAMMAR_LENGTH = 1 << 18
_STACK_BYTES = 512 << 20
_THREADS = 4


class DeepStack:
    """Work can't be stopped once it runs, so only a few run at once. One that is still queued can be."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "grammar")

    async def run(self, work: Callable[[], T]) -> T:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            result = self._executor.submit(work)
        finally:
            threading.stack_size(usual)
        return await asyncio.wrap_future(result)
