"""Lends a process to each grammar, and shares the CPU so that a quick grammar never waits for a slow one."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from kvrelay_core import machine
from kvrelay_core.errors import UnavailableError
from kvrelay_core.grammar_processes.fork_server import ForkServer
from kvrelay_core.grammar_processes.process import Call, GrammarProcess

MAX_PROCESSES = 256  # as many as the sequences that a pod runs at once
MAX_MEMORY_BYTES = 1 << 30  # that those in use may gain together
_MEMORY_CHECK_PERIOD_S = 0.1
_MAX_IDLE = 16
_MAX_IDLE_BYTES = 8 << 20  # one that has gained more is not kept

# A compile that has had so many seconds of CPU time gives up its turn, and queues with others as slow.
_COMPILE_STAGES_S = (0.1, 1.0, math.inf)
_TURN_S = 0.1  # of CPU time, for late masks


class GrammarPool:
    """Its processes share what `make_state` returns, which is made in a child when the first is needed."""

    def __init__(self, make_state: Callable[[], object]) -> None:
        self._make_state = make_state
        self._server: ForkServer | None = None
        self._idle: list[GrammarProcess] = []
        self._lent: set[GrammarProcess] = set()
        self._memory_watch: asyncio.Task[None]  # runs while any is lent
        self._places = asyncio.Semaphore(MAX_PROCESSES)
        num_turns = max(2, machine.num_usable_cores() // 4)
        self._compile_turns = defaultdict[object, asyncio.Semaphore](lambda: asyncio.Semaphore(num_turns))
        self._mask_turns = asyncio.Semaphore(num_turns)

    @contextlib.asynccontextmanager
    async def start(self, subject: str, length: int, compile_it: Call) -> AsyncIterator[GrammarProcess]:
        """A process that has made this call, for a grammar of this length. Leaving stops all of its work."""
        async with contextlib.AsyncExitStack() as loan:
            process = None
            for stage, cpu_s in enumerate(_COMPILE_STAGES_S):
                # Until it has run, its length is the only hint of its cost.
                turns = self._compile_turns[stage, 0 if stage else length.bit_length() // 3]
                if turns.locked():  # it will start over, so that those in a queue hold no memory
                    process = None
                    await loan.aclose()
                async with turns:
                    if not process:
                        process = await loan.enter_async_context(self._borrow(subject))
                        process.send(compile_it)
                    if await process.run(cpu_s):
                        break
            assert process
            if process.error:
                raise process.error
            yield process

    async def finish(self, process: GrammarProcess) -> None:
        """Wait until it has replied to all of its calls, or has an error. Slow ones take turns."""
        is_done = await process.run(cpu_s := _TURN_S)
        while not is_done:
            process.pause()
            async with self._mask_turns:
                process.resume()
                is_done = await process.run(cpu_s := cpu_s + _TURN_S)

    @contextlib.asynccontextmanager
    async def _borrow(self, subject: str) -> AsyncIterator[GrammarProcess]:
        async with self._places:
            process = self._take()
            if not self._lent:
                self._memory_watch = asyncio.create_task(self._watch_memory())
            self._lent.add(process)
            try:
                await process.begin(subject)
                yield process
            finally:
                self._give_back(process)

    def _take(self) -> GrammarProcess:
        while self._idle:
            if (process := self._idle.pop()).is_reusable:
                return process
            process.close()
        try:
            if not self._server or not self._server.is_running:
                self._server = ForkServer(self._make_state)
            return GrammarProcess(self._server)
        except OSError as error:
            raise UnavailableError(f"cannot start a process for the request's grammar: {error}") from None

    def _give_back(self, process: GrammarProcess) -> None:
        self._lent.remove(process)
        if not self._lent:
            self._memory_watch.cancel()
        if len(self._idle) < _MAX_IDLE and process.is_reusable and process.memory_growth() <= _MAX_IDLE_BYTES:
            self._idle.append(process)
        else:
            process.close()

    async def _watch_memory(self) -> None:
        """End the largest until the rest fit. Only one that takes most of the memory is itself to blame."""
        while True:
            await asyncio.sleep(_MEMORY_CHECK_PERIOD_S)
            sizes = {process: process.memory_growth() for process in self._lent}
            while sum(sizes.values()) > MAX_MEMORY_BYTES:
                largest, limit_mib = max(sizes, key=sizes.__getitem__), MAX_MEMORY_BYTES >> 20
                if sizes.pop(largest) > MAX_MEMORY_BYTES // 2:
                    largest.refuse(f"half of the {limit_mib} MiB of memory that all grammars share")
                else:
                    reason = f"grammars have filled their {limit_mib} MiB of memory"
                    largest.end(UnavailableError(f"{reason}, and {largest.subject} took the most"))
