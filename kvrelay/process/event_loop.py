"""Runs a server on uvloop until it fails or a signal asks it to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import uvloop

from kvrelay_core.errors import SetupError

log = logging.getLogger(__name__)


def run_until_signal(
    server: Coroutine[Any, Any, None], drain: Callable[[], Awaitable[None]], drain_seconds: float
) -> None:
    """SIGTERM lets the server's requests finish first. SIGINT, or a second SIGTERM, stops it at once."""

    async def run() -> None:
        task, draining = asyncio.create_task(server), list[asyncio.Task[None]]()

        def stop() -> None:
            if not task.cancelling():  # a second Ctrl-C must not cut the clean-up short
                task.cancel()

        async def drain_and_stop() -> None:
            log.info("Draining, for up to %g s", drain_seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(drain(), drain_seconds)
            stop()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop)
        loop.add_signal_handler(
            signal.SIGTERM,
            lambda: stop() if draining else draining.append(loop.create_task(drain_and_stop())),
        )
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # Collecting garbage among the objects that imports made would stall every stream for about 0.1 s.
    gc.freeze()
    try:
        uvloop.run(run())
    except ExceptionGroup as group:
        if isinstance(group.exceptions[0], SetupError):
            raise group.exceptions[0] from None
        raise
