"""Follows the addresses behind a DNS name, such as a headless Service's."""

import asyncio
import logging
import socket
from collections.abc import Collection
from typing import Protocol

from kvrelay_core.rpc import join_address
from kvrelay_core.settings import DNS_PREFIX, Role
from router_service.fleet.registry import PodView

_PERIOD_S = 1.0
# DNS answers can be stale or cut short, so a working pod is removed only once this many have left it out.
_MAX_ABSENCES = 30

log = logging.getLogger(__name__)


class Members(Protocol):
    def add(self, role: Role, address: str) -> PodView: ...

    def remove(self, pod: PodView) -> None: ...


class Discovery:
    """DNS only says where to connect. Whether a pod gets requests is up to its own reports."""

    def __init__(self, members: Members, role: Role, target: str) -> None:
        host, _, port = target.removeprefix(DNS_PREFIX).rpartition(":")
        self.has_looked = asyncio.Event()
        self._members = members
        self._role = role
        self._host, self._port = host.strip("[]"), int(port)
        self._pods: dict[str, PodView] = {}
        self._absences: dict[str, int] = {}
        self._is_failing = False

    async def follow(self) -> None:
        while True:
            self.update(await self._resolve())
            self.has_looked.set()
            await asyncio.sleep(_PERIOD_S)

    def update(self, addresses: Collection[str]) -> None:
        """Add and remove pods. An empty answer may be the resolver's fault, so it counts as no absence."""
        for address in addresses:
            self._absences[address] = 0
            if address not in self._pods:
                self._pods[address] = self._members.add(self._role, address)
        for address in [address for address in self._pods if address not in addresses]:
            pod = self._pods[address]
            self._absences[address] += bool(addresses)
            if pod.info is None or (self._absences[address] >= _MAX_ABSENCES and not pod.draining):
                del self._pods[address], self._absences[address]
                self._members.remove(pod)

    async def _resolve(self) -> list[str]:
        try:
            found = await asyncio.to_thread(
                socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            if not self._is_failing:
                log.warning(
                    "Cannot resolve %s (--%s), and will keep trying: %s", self._host, self._role, error
                )
            self._is_failing = True
            return []
        self._is_failing = False
        return sorted({join_address(str(address[0]), self._port) for *_, address in found})
