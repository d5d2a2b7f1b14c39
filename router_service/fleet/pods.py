"""The router's pods, as they come and go: a link to each, and a way to wait for one."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence

from kvrelay_core import rpc
from kvrelay_core.errors import UnavailableError
from kvrelay_core.settings import DNS_PREFIX, Role
from router_service.fleet.discovery import Discovery
from router_service.fleet.links import PodLink
from router_service.fleet.registry import PodView, Registry

_FIRST_CONTACT_S = 2.0


class Fleet:
    def __init__(
        self, registry: Registry, dialer: rpc.Dialer, patience_s: float, on_report: Callable[[PodView], None]
    ) -> None:
        self.links: dict[PodView, PodLink] = {}
        self.started = False
        # The smallest token limit among the ready decode pods. It keeps its value while none is ready.
        self.max_tokens: int | None = None
        self._registry = registry
        self._dialer = dialer
        self._patience_s = patience_s
        self._giving_up: asyncio.TimerHandle | None = None
        self._on_report = on_report
        self._tasks: asyncio.TaskGroup
        self._following: dict[PodView, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._decode_pods: list[PodView] = []
        self._without_pods_since = -math.inf
        self._stopped = False

    async def connect(self, pods: Sequence[tuple[Role, str]], tasks: asyncio.TaskGroup) -> None:
        """Try each pod once, so that the first request finds all that are up. `tasks` then follow them."""
        self._tasks = tasks
        tasks.create_task(self._run_until_cancelled())
        names = [Discovery(self, role, address) for role, address in pods if address.startswith(DNS_PREFIX)]
        for name in names:
            tasks.create_task(name.follow())
        for role, address in pods:
            if not address.startswith(DNS_PREFIX):
                self.add(role, address)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CONTACT_S):
                for name in names:
                    await name.has_looked.wait()
                for link in list(self.links.values()):
                    await link.tried.wait()
        self.started = True
        self.announce()

    def add(self, role: Role, address: str) -> PodView:
        pod = self._registry.add(role, address)
        self.links[pod] = PodLink(self._registry, pod, self._dialer, self._on_change)
        self._following[pod] = self._tasks.create_task(self.links[pod].follow())
        return pod

    def remove(self, pod: PodView) -> None:
        """Stop following a pod. Its requests fail over to other pods."""
        self._registry.remove(pod)
        del self.links[pod]
        self._following.pop(pod).cancel()
        self._on_change(pod)

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self) -> None:
        """Wait until the set of ready decode pods changes, or `announce` is called."""
        await self._changed.wait()

    async def wait_for_decode_pods(self, fits: Callable[[PodView], bool]) -> list[PodView]:
        """Once there has been no decode pod for `patience_s`, requests fail at once."""
        loop = asyncio.get_running_loop()
        deadline = (loop.time() if self._decode_pods else self._without_pods_since) + self._patience_s
        while not self._stopped and not (self.started and any(map(fits, self._decode_pods))):
            if loop.time() >= deadline:
                raise UnavailableError(self._why_none())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self.next_change()
        if self._stopped:
            raise UnavailableError("this router is shutting down")
        return list(filter(fits, self._decode_pods))

    def _why_none(self) -> str:
        if self.started and self._decode_pods:
            return "no ready decode pod has the weights and the room to go on with this request"
        problems = [f"{pod.address}: {pod.problem}" for pod in self._registry.pods if pod.role == "decode"]
        return f"no decode pod is ready; {'; '.join(problems) or 'none has been found yet'}"

    def _on_change(self, pod: PodView) -> None:
        self._take_stock()
        self._on_report(pod)

    def _take_stock(self) -> None:
        if (ready := self._registry.ready("decode")) is self._decode_pods:
            return
        loop = asyncio.get_running_loop()
        if ready:
            self.max_tokens = min(each.max_tokens for each in ready)
        elif self._decode_pods:
            self._without_pods_since = loop.time()
            if self._giving_up:
                self._giving_up.cancel()
            self._giving_up = loop.call_later(self._patience_s, self._give_up)
        self._decode_pods = ready
        self.announce()

    def _give_up(self) -> None:
        self._registry.stop_expecting()
        self._take_stock()

    async def _run_until_cancelled(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._stopped = True
            self.announce()
