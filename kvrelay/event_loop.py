"""Runs a server on uvloop until it fails or a signal asks it to stop."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

from kvrelay_core.errors import SetupError


def run_until_signal(server: Coroutine[Any, Any, None]) -> None:
    async def run() -> None:
        task = asyncio.create_task(server)
        for number in (signal.SIGINT, signal.SIGTERM):
            # Only once: a second Ctrl-C must not cut the clean-up short.
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # A full collection of all that the imports made would hold up every stream for a tenth of a second.
    gc.freeze()
    try:
        uvloop.run(run())
    except ExceptionGroup as group:
        if isinstance(group.exceptions[0], SetupError):
            raise group.exceptions[0] from None
        raise
