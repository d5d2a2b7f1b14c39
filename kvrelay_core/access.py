"""Who may call a server, and how its ports are encrypted."""

import hmac
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kvrelay_core.errors import SetupError

# Probes and reflection tell nothing that the project's own source doesn't.
OPEN_METHODS = ("/grpc.health.", "/grpc.reflection.", "/vllm.grpc.engine.VllmEngine/HealthCheck")


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata or headers that present a key."""
    return (("authorization", f"Bearer {key}"),) if key else ()


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path

    def ssl_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would ask for one
        except OSError as error:
            reason = "they must be PEM, belong together and need no password"
            reason = reason if isinstance(error, ssl.SSLError) else str(error.strerror)
            raise SetupError(
                f"cannot use --tls-cert {self.cert} with --tls-key {self.key}: {reason}"
            ) from None
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.cert.read_bytes())])


@dataclass(frozen=True)
class Guard:
    """With no keys, it lets everyone in."""

    keys: Sequence[str] = field(default=(), repr=False)
    tls: Tls | None = None
    refusal: str = "the API key is missing or wrong; send it as `authorization: Bearer KEY`"

    @classmethod
    def of_pod(cls, secret: str | None) -> "Guard":
        return cls([secret] if secret else [], refusal="this pod has another --pod-secret")

    def accepts(self, key: str) -> bool:
        given = key.encode(errors="replace")
        return not self.keys or any(hmac.compare_digest(given, own.encode()) for own in self.keys)

    def accepts_bearer(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        return self.accepts(key.strip() if scheme.lower() == "bearer" else "")

    def interceptors(self) -> "list[grpc.aio.ServerInterceptor]":
        return [_KeyCheck(self)] if self.keys else []


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = str(dict(details.invocation_metadata or ()).get("authorization", ""))
        if details.method.startswith(OPEN_METHODS) or self._guard.accepts_bearer(authorization):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(
            self._refuse
        )  # this kind fits every call, and reads nothing

    async def _refuse(self, messages: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._guard.refusal)
