"""A stdout and a stderr that never make a server wait for their reader."""

import atexit
import contextlib
import io
import os
import select
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

_BACKLOG_BYTES = 1 << 20  # several lines for each request of a full router, should they all end at once
_LAST_WORDS_BYTES = 16 << 10
_EXIT_WAIT_S = 1.0


class LossyWriter(io.RawIOBase):
    """Queues what it is given for a thread that writes it. Past the backlog, the oldest lines are dropped.

    The newest are kept because they may say why the process is about to exit.
    """

    def __init__(self, descriptor: int, describe_gap: Callable[[int], str]) -> None:
        self.num_dropped = 0  # lines
        self._num_described = 0
        self._descriptor = descriptor
        self._describe_gap = describe_gap
        self._backlog = deque[bytes]()
        self._backlog_bytes = 0
        self._is_writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_backlog, name="output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        text = bytes(data)
        with self._changed:
            self._backlog.append(text)
            self._backlog_bytes += len(text)
            self._trim(_BACKLOG_BYTES)
            self._changed.notify_all()
        return len(text)

    def finish(self) -> None:
        """Wait a little for the backlog to go out. If the reader is too slow for that, skip to its end."""
        with self._changed:
            for size in (_BACKLOG_BYTES, _LAST_WORDS_BYTES):
                self._trim(size)
                self._changed.wait_for(lambda: not self._backlog and not self._is_writing, _EXIT_WAIT_S)

    def _trim(self, size: int) -> None:
        while self._backlog_bytes > size and len(self._backlog) > 1:
            self.num_dropped += self._take_oldest().count(b"\n")

    def _take_oldest(self) -> bytes:
        text = self._backlog.popleft()
        self._backlog_bytes -= len(text)
        return text

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                self._is_writing, gap = True, self.num_dropped - self._num_described
                # A pipe keeps a write of up to PIPE_BUF whole, so lines of several processes don't mix.
                batch = self._take_oldest()
                while self._backlog and len(batch) + len(self._backlog[0]) <= select.PIPE_BUF:
                    batch += self._take_oldest()
            if gap and not self._send(f"{self._describe_gap(gap)}\n".encode()):
                self._num_described += gap
            unsent = self._send(batch)
            with self._changed:
                self.num_dropped += unsent.count(b"\n")
                self._is_writing = False
                self._changed.notify_all()

    def _send(self, text: bytes) -> bytes:
        """Return what could not be written, because the reader has gone or the disk is full."""
        with contextlib.suppress(OSError):
            while text:
                try:
                    text = text[os.write(self._descriptor, text) :]
                except BlockingIOError:
                    poll = select.poll()
                    poll.register(self._descriptor, select.POLLOUT)
                    poll.poll()
        return text


def never_block(describe_gap: Callable[[int], str]) -> None:
    """Take over stdout and stderr, unless they are closed or a program that embeds this one has.

    `describe_gap` gives the line that stands in for so many dropped ones.
    """
    if sys.stdout is sys.__stdout__ and sys.stdout:
        sys.stdout = _lossy(sys.stdout, describe_gap)
    if sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr = _lossy(sys.stderr, describe_gap)
    atexit.register(_finish)


def num_dropped_lines() -> int:
    return sum(writer.num_dropped for _, writer in _lossy_streams())


def exit_now(code: int) -> NoReturn:
    """End the process from any thread, with no clean-up but for its last lines."""
    try:
        _finish()
    finally:
        os._exit(code)


def _finish() -> None:
    for stream, writer in _lossy_streams():
        stream.flush()
        writer.finish()


def _lossy_streams() -> list[tuple[TextIO, LossyWriter]]:
    buffers = [(stream, getattr(stream, "buffer", None)) for stream in (sys.stderr, sys.stdout)]
    return [(stream, buffer) for stream, buffer in buffers if isinstance(buffer, LossyWriter)]


def _lossy(stream: TextIO, describe_gap: Callable[[int], str]) -> TextIO:
    _unblock(stream.fileno())
    writer: Any = LossyWriter(stream.fileno(), describe_gap)
    return io.TextIOWrapper(writer, stream.encoding, "backslashreplace", line_buffering=True)


def _unblock(descriptor: int) -> None:
    """Have a native library's write fail where it would wait.

    Such writes stay direct, since a crash's message would not outlive the process in a queue.
    """
    mode, is_terminal = os.fstat(descriptor).st_mode, os.isatty(descriptor)
    if not (is_terminal or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return
    try:
        # The flag belongs to an open file, which the parent shares. Opening it anew leaves the parent's be.
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:  # a socket, or another user's pipe or terminal
        if not is_terminal:  # a shell reads from its terminal, and would fail
            os.set_blocking(descriptor, False)
    else:
        os.dup2(own, descriptor)
        os.close(own)
