"""Ends a pod whose event loop hangs. Peers wouldn't notice: gRPC's own threads answer their pings."""

import asyncio
import logging
import sys
import threading
import time
import traceback

from kvrelay_core import output

_MAX_MISSED_BEATS = 7  # a second each. They are counted, so that a pod that was frozen as a whole goes on

log = logging.getLogger(__name__)


def exit_if_loop_hangs() -> None:
    loop, answered = asyncio.get_running_loop(), threading.Event()

    def watch() -> None:
        missed = 0
        while missed < _MAX_MISSED_BEATS:
            answered.clear()
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:  # it has closed
                return
            time.sleep(1)
            missed = 0 if answered.is_set() else missed + 1
        log.error("The event loop has stalled for %d s. Its threads' stacks follow\n%s", missed, _stacks())
        output.exit_now(1)

    threading.Thread(target=watch, name="loop watch", daemon=True).start()


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )
