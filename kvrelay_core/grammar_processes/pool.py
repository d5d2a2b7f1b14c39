"""Lends a process to each grammar, and shares the CPU so that a cheap grammar never waits for a dear one."""

import asyncio
import contextlib
import math
import os
import socket
import subprocess
import sys
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from kvrelay_core import machine
from kvrelay_core.errors import OverloadedError, UnavailableError
from kvrelay_core.grammar_processes import fork_server
from kvrelay_core.grammar_processes.process import MAX_CPU_S, Call, GrammarProcess

MAX_PROCESSES = 256  # as many as the sequences that a pod runs at once
MAX_DEAR = 32  # each keeps its process and its memory while it waits for a turn
_MAX_IDLE = 4

# Work that has had so many seconds of CPU time is paused, and waits for a turn among work that has had as
# much. From the second mark on it is *dear*, and has a low priority.
_BRIEF_S, _DEAR_S, _VERY_DEAR_S = 0.05, 0.25, 1.0


class GrammarPool:
    """Its processes share what `make_state` returns, which is made in a child when the first is needed."""

    def __init__(self, make_state: Callable[[], object]) -> None:
        self._make_state = make_state
        self._server: _ForkServer | None = None
        self._idle: list[GrammarProcess] = []
        self._places = asyncio.Semaphore(MAX_PROCESSES)
        self._num_dear = 0
        num_turns = max(2, machine.num_usable_cores() // 4)
        self._first_turns = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(num_turns))
        self._later_turns = defaultdict[float, asyncio.Semaphore](lambda: asyncio.Semaphore(num_turns))

    @contextlib.asynccontextmanager
    async def start(self, subject: str, length: int, compile_it: Call) -> AsyncIterator[GrammarProcess]:
        """A process that has made this call, for a grammar of this length. Leaving stops all of its work."""
        async with contextlib.AsyncExitStack() as stack:
            async with self._first_turns[length.bit_length() // 3]:  # among grammars of about its length
                await stack.enter_async_context(self._places)
                process = self._take()
                stack.callback(self._give_back, process)
                await process.begin(subject)
                process.send(compile_it)
                await process.run(_BRIEF_S)
            await self.finish(process)
            if process.error:
                raise process.error
            yield process

    async def finish(self, process: GrammarProcess) -> None:
        """Wait until it has replied to all of its calls, or has an error."""
        if await process.run(_BRIEF_S) or await self._run_in_turn(process, _DEAR_S):
            return
        if self._num_dear >= MAX_DEAR:
            message = f"this request's grammar is slow, and {MAX_DEAR} slow ones are under way already"
            process.end(OverloadedError(message, math.ceil(MAX_CPU_S)))
            return
        process.lower_priority()
        self._num_dear += 1
        try:
            if not await self._run_in_turn(process, _VERY_DEAR_S):
                await self._run_in_turn(process, math.inf)
        finally:
            self._num_dear -= 1

    async def _run_in_turn(self, process: GrammarProcess, cpu_s: float) -> bool:
        process.pause()
        async with self._later_turns[cpu_s]:
            process.resume()
            return await process.run(cpu_s)

    def _take(self) -> GrammarProcess:
        while self._idle:
            if (process := self._idle.pop()).is_reusable:
                return process
            process.close()
        try:
            if not self._server or not self._server.is_running:
                self._server = _ForkServer(self._make_state)
            return self._server.fork()
        except OSError as error:
            raise UnavailableError(f"cannot start a process for the request's grammar: {error}") from None

    def _give_back(self, process: GrammarProcess) -> None:
        if process.is_reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(process)
        else:
            process.close()


class _ForkServer:
    """It and its children end when its socket closes, so none outlives this process."""

    def __init__(self, make_state: Callable[[], object]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", fork_server.__name__],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                process_group=0,
                # A fork has none of its parent's other threads, so libraries must not start any.
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
            )
        self._control.sendall(fork_server.pack(make_state))
        self._control.setblocking(False)
        weakref.finalize(self, self._control.close)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> GrammarProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return GrammarProcess(ours)
