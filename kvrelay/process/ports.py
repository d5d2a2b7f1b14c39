"""Where a router or a pod listens, whom it lets in, and how long it takes to stop."""

from dataclasses import dataclass, field

from kvrelay_core import rpc
from kvrelay_core.access import Guard
from kvrelay_core.errors import SetupError


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int | None  # None for a pod that serves no HTTP
    drain_seconds: float
    pod_secret: str | None = field(repr=False)
    guard: Guard = field(default_factory=Guard)  # only a router uses it

    def check(self) -> None:
        """Fail before a model loads, and with the system's reason, which gRPC would only log."""
        if self.grpc == self.http != 0:
            raise SetupError(f"--port and --http-port are both {self.grpc}; they must differ")
        if self.guard.tls:
            self.guard.tls.ssl_context()
        rpc.bind(self.host, self.grpc, "--port").close()
        if self.http is not None:
            rpc.bind(self.host, self.http, "--http-port").close()
