"""How the processes of one pod talk: rank 0 has a socket to each of the others."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np

from kvrelay_core.errors import SetupError

T = TypeVar("T")


class RankGoneError(SetupError):
    """The other end of a link has closed it."""


class Link:
    """Carries JSON values, with bytes and flat arrays anywhere in them. It is for one thread."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self.rank = rank  # of the other end
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        blobs: list[bytes] = []

        def attach(value: Any) -> object:
            blobs.append(bytes(value))
            return {
                "$blob": value.dtype.str if isinstance(value, np.ndarray) else None,
                "size": len(blobs[-1]),
            }

        text = json.dumps(message, default=attach).encode()
        try:
            self._connection.send_bytes(b"".join([text, b"\n", *blobs]))
        except OSError:
            raise self._gone() from None

    def fail(self, error: SetupError) -> None:
        """Have the other end's next `receive` raise it."""
        self.send({"$error": str(error)})

    def receive(self) -> Any:
        try:
            data = self._connection.recv_bytes()
        except (OSError, EOFError):
            raise self._gone() from None
        text = data[: data.index(b"\n")]
        unread = memoryview(data)[len(text) + 1 :]

        def detach(value: dict[str, Any]) -> object:
            nonlocal unread
            if "$error" in value:
                raise SetupError(f"rank {self.rank}: {value['$error']}")
            if "$blob" not in value:
                return value
            blob, unread = unread[: value["size"]], unread[value["size"] :]
            return np.frombuffer(blob, value["$blob"]).copy() if value["$blob"] else bytes(blob)

        return json.loads(text, object_hook=detach)

    def close(self) -> None:
        self._connection.close()

    def _gone(self) -> RankGoneError:
        return RankGoneError(f"rank {self.rank} of this pod is gone")


@dataclass(frozen=True)
class Ranks:
    """One rank's links: for rank 0 those to the others, and for any other the one to rank 0."""

    rank: int = 0
    count: int = 1
    links: Sequence[Link] = ()  # for loading, and then for the engine's thread
    transfer_links: Sequence[Link] = ()

    def decide(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes it, and every rank returns it."""
        value: T = self.links[0].receive() if self.rank else compute()
        for link in () if self.rank else self.links:
            link.send(value)
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.rank:
            self.links[0].send(value)
        return self.decide(lambda: [value, *(link.receive() for link in self.links)])


def path_of(descriptor: int) -> str:
    """By which another rank can open a file that has no name."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"
