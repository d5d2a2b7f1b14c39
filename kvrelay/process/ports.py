"""Where a router or a pod listens, whom it lets in, and how long it takes to stop."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from kvrelay_core import rpc
from kvrelay_core.access import Guard
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import MutualTls, Tls

_RELOAD_PERIOD_S = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int | None  # None for a pod that serves no HTTP
    drain_seconds: float
    pod_secret: str | None = field(repr=False)
    pod_tls: MutualTls | None = None
    guard: Guard = field(default_factory=Guard)  # only a router uses it

    def dialer(self) -> rpc.Dialer:
        return rpc.Dialer(self.pod_secret, self.pod_tls)

    def pod_guard(self) -> Guard:
        return Guard.of_pod(self.pod_secret, self.pod_tls)

    @contextlib.asynccontextmanager
    async def reloading_certificates(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            for tls in filter(None, (self.pod_tls, self.guard.tls)):
                stack.callback(asyncio.create_task(_keep_current(tls)).cancel)
            yield

    def check(self) -> None:
        """Fail before a model loads, and with the system's reason, which gRPC would only log."""
        if self.grpc == self.http != 0:
            raise SetupError(f"--port and --http-port are both {self.grpc}; they must differ")
        rpc.bind(self.host, self.grpc, "--port").close()
        if self.http is not None:
            rpc.bind(self.host, self.http, "--http-port").close()


async def _keep_current(tls: Tls) -> None:
    while True:
        if await asyncio.to_thread(tls.reload):
            log.info("Reloaded %s", tls)
        await asyncio.sleep(_RELOAD_PERIOD_S)
