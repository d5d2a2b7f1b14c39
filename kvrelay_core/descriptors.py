"""A server's file descriptors: takes all that it may, and refuses connections before they run out."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import resource
import select
import socket
import time
from collections.abc import Hashable, Iterator

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_MAX_RESERVE = 128
_GRACE_S = 1.0
_LOOK_PERIOD_S = 0.25
_WARNING_PERIOD_S = 10.0

log = logging.getLogger("kvrelay.descriptors")


def raise_limit() -> None:
    """Raise the soft limit on open files to the hard one. Child processes inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the kernel's ceiling is lower. Refusals name the limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Reserve:
    """The process's highest descriptors, as one of its ports sees them.

    The kernel hands out the lowest free number, so a connection gets one of these only when all others are
    in use. Such a connection is told why it is refused, and then closed. No other is ever touched.
    """

    def __init__(self) -> None:
        self.port = 0  # set once the server has bound one
        self._limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.descriptors = range(self._limit - min(self._limit // 4, _MAX_RESERVE), self._limit)
        self._poll = select.poll()
        for descriptor in self.descriptors:
            self._poll.register(descriptor, 0)
        self._warned_at = -math.inf

    def refuse(self) -> str:
        """Return the reason for a refusal, and log it now and then."""
        reason = f"too many connections for the server's limit of {self._limit} open files (ulimit -Hn)"
        if (now := time.monotonic()) - self._warned_at > _WARNING_PERIOD_S:
            self._warned_at = now
            log.warning("Refusing new clients on port %d: %s", self.port, reason)
        return reason

    def has_room(self) -> bool:
        """Whether one more connection would leave a quarter of the reserve for files, children and pods."""
        try:
            lowest_free = os.open(os.devnull, os.O_RDONLY)
        except OSError:
            return False
        os.close(lowest_free)
        return lowest_free < self._limit - len(self.descriptors) // 4

    def peers(self) -> set[Hashable]:
        """The clients whose connections to the port are in the reserve."""
        return {peer for peer, _ in self._connections()}

    async def keep_clear(self) -> None:
        """Until cancelled, hang up on those clients, once they have had a moment to ask and be refused."""
        first_seen: dict[Hashable, float] = {}
        while True:
            await asyncio.sleep(_LOOK_PERIOD_S)
            now, before, first_seen = time.monotonic(), first_seen, {}
            for peer, connection in self._connections():
                first_seen[peer] = before.get(peer, now)
                if now - first_seen[peer] >= _GRACE_S:
                    self.refuse()
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)  # its owner sees that, and closes it

    def _connections(self) -> Iterator[tuple[Hashable, socket.socket]]:
        """gRPC doesn't show its sockets, so each is borrowed by number, until the next is asked for."""
        closed = {descriptor for descriptor, events in self._poll.poll(0) if events & select.POLLNVAL}
        for descriptor in set(self.descriptors) - closed:
            with contextlib.suppress(OSError):  # it is no connected socket, or has closed since
                found = socket.socket(fileno=descriptor)
                try:
                    if found.family in _INTERNET and found.getsockname()[1] == self.port:
                        yield peer_of(*found.getpeername()[:2]), found
                finally:
                    found.detach()


def peer_of(host: str, port: int) -> Hashable:
    """The same for each spelling of an address."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
