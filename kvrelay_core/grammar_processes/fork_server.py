"""A child that loads once what grammars need, and then forks a process for each socket that it is sent."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from kvrelay_core.errors import InvalidRequestError, SetupError, UnavailableError

# llguidance recurses along a schema's $refs, and a chain of a few thousand would end the process on a
# usual stack. This one holds the longest chain that fits in a grammar, and is touched only as it is used.
MAX_GRAMMAR_LENGTH = 1 << 18
_STACK_BYTES = 512 << 20

# For one call. CPU time is counted, not the clock's, so that a busy machine refuses no grammar.
MAX_CPU_S = 5.0

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


def pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


class ForkServer:
    """The parent's end. The server and all its forks are killed when this is dropped, or the parent dies."""

    def __init__(self, make_state: Callable[[], object]) -> None:
        self._control, theirs = socket.socketpair()
        weakref.finalize(self, self._control.close)
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the working directory off the import path. Python 3.12 warns of a thread's fork.
                [sys.executable, "-P", "-Wignore::DeprecationWarning", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # a new group, which holds only the server and its forks
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},  # a fork would lack the pool's threads
            )
        self.pid = self._process.pid
        self._control.sendall(pack(make_state))
        self._control.setblocking(False)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> socket.socket:
        """Does not wait: the new process announces itself on the socket."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours


def main() -> None:
    """Standard input is a socket. It brings a function that makes the state, and then the other sockets."""
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_fork_on_demand, args=[socket.socket(fileno=sys.stdin.fileno())])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left as a zombie
    thread.start()
    thread.join()
    # The parent has gone, and a busy fork would not notice. Only a group that we lead has our id.
    os.killpg(os.getpid(), signal.SIGKILL)


def _fork_on_demand(control: socket.socket) -> None:
    """A child's only thread is a copy of this one, with its deep stack."""
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            state = _receive(control)()
        except SetupError as error:
            state = UnavailableError(f"cannot compile grammars: {error}")
        gc.freeze()  # a collection in a child would otherwise copy every page that it shares
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                if _forks_as_child():
                    control.close()
                    _serve(connection, state)


def _forks_as_child() -> bool:
    try:
        return os.fork() == 0
    except OSError as error:  # only this socket's request fails
        print(f"Cannot start a process for a grammar: {error}", file=sys.stderr)
        return False


def _serve(connection: socket.socket, state: object) -> None:
    """Reply with the process id, and then to each call. Every reply comes with the CPU time so far."""
    try:
        connection.sendall(
            pack((state if isinstance(state, Exception) else os.getpid(), time.process_time()))
        )
        while True:
            for call in _receive(connection):
                # The parent enforces the limit. This ends a call that has lost both parent and server.
                signal.setitimer(signal.ITIMER_PROF, 2 * MAX_CPU_S)
                try:
                    reply = state if isinstance(state, Exception) else call(state)
                except InvalidRequestError as error:
                    reply = error
                connection.sendall(pack((reply, time.process_time())))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _receive(connection: socket.socket) -> Any:
    (length,) = HEADER.unpack(_read(connection, HEADER.size))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (part := connection.recv(length - len(data))):
            raise EOFError
        data += part
    return data


if __name__ == "__main__":
    main()
