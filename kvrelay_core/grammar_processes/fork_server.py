"""The children's side: a server that loads once what grammars need, and forks a process for each socket."""

import gc
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from typing import Any

from kvrelay_core.errors import InvalidRequestError

# llguidance recurses along a schema's $refs, and a chain of a few thousand would end the process on a
# usual stack. This one holds the longest chain that fits in a grammar, and is touched only as it is used.
MAX_GRAMMAR_LENGTH = 1 << 18
_STACK_BYTES = 512 << 20

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


def pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


def main() -> None:
    """Standard input is a socket. It brings a function that makes the state, and then the other sockets."""
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_fork_on_demand, args=[socket.socket(fileno=sys.stdin.fileno())])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left as a zombie
    thread.start()
    thread.join()
    os.killpg(os.getpid(), signal.SIGKILL)  # the parent has gone, and a busy child would not notice


def _fork_on_demand(control: socket.socket) -> None:
    """A child's only thread is a copy of this one, with its deep stack."""
    state = _receive(control)()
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
        connection.sendall(pack((os.getpid(), time.process_time())))
        while True:
            for call in _receive(connection):
                try:
                    reply = call(state)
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
