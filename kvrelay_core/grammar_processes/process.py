"""One child process as its parent sees it: calls go in, replies come out, and its costs are watched."""

import asyncio
import contextlib
import pickle
import select
import time
from collections.abc import Callable
from typing import Any

import psutil

from kvrelay_core.errors import InvalidRequestError, UnavailableError
from kvrelay_core.grammar_processes.fork_server import HEADER, MAX_CPU_S, ForkServer, pack

Call = Callable[[Any], object]  # is pickled, and gets the child's state

_LOOK_PERIOD_S = 0.02
# Calls that run over their allowance by so much in all lower a process's priority. Quick ones pay it back.
_CALL_ALLOWANCE_S = 0.01
_MAX_OVERRUN_S = 0.5
_LOW_PRIORITY = 10  # a tenth of a busy core
_READ_BYTES = 1 << 16


class GrammarProcess:
    """For one thread at a time, though any may measure or end it. Only `wait` ever blocks."""

    def __init__(self, server: ForkServer) -> None:
        self.replies: list[Any] = []  # to the calls last sent
        self.error: Exception | None = None  # why the child has been ended
        self.subject = ""  # what errors call its grammar
        self._server_pid = server.pid
        self._connection = server.fork()
        self._connection.setblocking(False)
        self._child: psutil.Process | None = None
        self._num_calls = 1  # it starts by telling its id
        self._unsent, self._unread = memoryview(b""), bytearray()
        self._cpu_at_send = self._cpu_at_reply = self._overrun_s = 0.0
        self._first_memory = 0
        self._has_low_priority = False

    @property
    def is_busy(self) -> bool:
        return len(self.replies) < self._num_calls and not self.error

    @property
    def is_reusable(self) -> bool:
        """Only root can raise a priority again."""
        is_spoilt = self.is_busy or self.error or self._has_low_priority
        return not is_spoilt and self._child is not None and self._child.is_running()

    @property
    def cost_s(self) -> float:
        """The CPU time that `replies` took."""
        return self._cpu_at_reply - self._cpu_at_send

    def memory_growth(self) -> int:
        """In bytes, since it was forked."""
        return self._memory() - self._first_memory

    async def begin(self, subject: str) -> None:
        """Get ready for a new grammar."""
        self.subject, self._overrun_s = subject, 0.0
        while self.is_busy:
            await self._next_look()
        if not self._child and not self.error:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Had it died since it told its id, that id could be a stranger's by now.
                if (child := psutil.Process(self.replies[0])).ppid() == self._server_pid:
                    self._child = child
                    self._first_memory = self._memory()
            if not self._child:
                self._note_death()

    def send(self, *calls: Call) -> None:
        """It must not be busy."""
        self.replies, self._num_calls, self._cpu_at_send = [], len(calls), self._cpu_at_reply
        self._unsent = memoryview(pack(calls))
        self._exchange(0)

    def wait(self, num_replies: int, deadline: float) -> bool:
        """Whether there are so many replies by the deadline, which is on the monotonic clock."""
        while len(self.replies) < num_replies and not self.error:
            poll = select.poll()
            poll.register(self._connection, select.POLLOUT if self._unsent else select.POLLIN)
            if not poll.poll(1000 * max(0.0, deadline - time.monotonic())):
                break
            self._exchange(num_replies)
        return len(self.replies) >= num_replies

    async def run(self, cpu_s: float) -> bool:
        """Wait until it is done, or else until its calls have had so much CPU time, and return False."""
        while self.is_busy:
            await self._next_look()
            if self.is_busy and self._check_cpu_time() > cpu_s:
                break
        return not self.is_busy

    def pause(self) -> None:
        self._control(psutil.Process.suspend)

    def resume(self) -> None:
        self._control(psutil.Process.resume)

    def refuse(self, limit: str) -> None:
        message = f"{self.subject} can't be enforced: compiling it or finding its next tokens takes over"
        self.end(InvalidRequestError(f"{message} {limit}"))

    def end(self, error: Exception) -> None:
        self.error = self.error or error
        self._control(psutil.Process.kill)

    def close(self) -> None:
        self.end(UnavailableError("the grammar's process has been closed"))
        self._connection.close()

    def _note_death(self) -> None:
        self.end(UnavailableError(f"the process that worked on {self.subject} has died"))

    def _yield_if_slow(self, unfinished_s: float) -> None:
        if not self._has_low_priority and self._overrun_s + unfinished_s > _MAX_OVERRUN_S:
            self._has_low_priority = True
            self._control(lambda child: child.nice(child.nice() + _LOW_PRIORITY))

    def _control(self, action: Callable[[psutil.Process], object]) -> None:
        """psutil first checks that the id has not passed to another process."""
        if self._child:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(self._child)

    def _memory(self) -> int:
        """Without the libraries' code, which all the processes share."""
        if self._child and not self.error:
            with contextlib.suppress(psutil.NoSuchProcess):
                info = self._child.memory_info()
                return int(info.rss - getattr(info, "shared", 0))
        return self._first_memory

    def _check_cpu_time(self) -> float:
        """Return the CPU time since the calls were sent."""
        assert self._child
        try:
            cpu_s = sum(self._child.cpu_times()[:2])
        except psutil.NoSuchProcess:  # the next read will tell
            return 0.0
        self._yield_if_slow(cpu_s - self._cpu_at_reply)
        if cpu_s - self._cpu_at_reply > MAX_CPU_S:
            self.refuse(f"{MAX_CPU_S:g} s of CPU time")
        return cpu_s - self._cpu_at_send

    async def _next_look(self) -> None:
        loop, due, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._connection.fileno()
        (loop.add_writer if self._unsent else loop.add_reader)(descriptor, due.set)
        timer = loop.call_later(_LOOK_PERIOD_S, due.set)
        try:
            await due.wait()
        finally:
            timer.cancel()
            (loop.remove_writer if self._unsent else loop.remove_reader)(descriptor)
        self._exchange(self._num_calls)

    def _exchange(self, num_replies: int) -> None:
        """Write and read as far as that needs no wait."""
        try:
            while self._unsent:
                self._unsent = self._unsent[self._connection.send(self._unsent) :]
            while len(self.replies) < num_replies and not self.error:
                if not (data := self._connection.recv(_READ_BYTES)):
                    raise EOFError
                self._unread += data
                self._take_replies()
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self._note_death()

    def _take_replies(self) -> None:
        while len(self._unread) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                return
            reply, cpu_s = pickle.loads(self._unread[HEADER.size : end])
            del self._unread[:end]
            call_s, self._cpu_at_reply = cpu_s - self._cpu_at_reply, cpu_s
            self._overrun_s = max(0.0, self._overrun_s + call_s - _CALL_ALLOWANCE_S)
            self._yield_if_slow(0)
            if isinstance(reply, Exception):
                self.end(reply)
                return
            self.replies.append(reply)
