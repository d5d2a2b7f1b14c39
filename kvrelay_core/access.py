"""Who may call a server."""

import hmac
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay_core.logs import about
from kvrelay_core.tls import MutualTls, Tls
from kvrelay_core.version import FIRST_POD_PROTOCOL, POD_PROTOCOL, protocol_mismatch

# Probes and reflection tell nothing that the project's own source doesn't.
OPEN_METHODS = ("/grpc.health.", "/grpc.reflection.", "/vllm.grpc.engine.VllmEngine/HealthCheck")
PROTOCOL_KEY = "kvrelay-pod-protocol"  # in the metadata of every call to a pod

log = logging.getLogger(__name__)


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata or headers that present a key."""
    return (("authorization", f"Bearer {key}"),) if key else ()


@dataclass(frozen=True)
class Guard:
    """With no keys, it lets everyone in."""

    keys: Sequence[str] = field(default=(), repr=False)
    tls: Tls | None = None
    refusal: str = "the API key is missing or wrong; send it as `authorization: Bearer KEY`"
    pod_protocol: int | None = None  # that which callers must speak

    @classmethod
    def of_pod(cls, secret: str | None = None, tls: MutualTls | None = None) -> "Guard":
        return cls([secret] if secret else [], tls, "this pod has another --pod-secret", POD_PROTOCOL)

    def accepts(self, key: str) -> bool:
        given = key.encode(errors="replace")
        return not self.keys or any(hmac.compare_digest(given, own.encode()) for own in self.keys)

    def accepts_bearer(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        return self.accepts(key.strip() if scheme.lower() == "bearer" else "")

    def objection(self, metadata: Mapping[str, object]) -> tuple[grpc.StatusCode, str] | None:
        if not self.accepts_bearer(str(metadata.get("authorization", ""))):
            return grpc.StatusCode.UNAUTHENTICATED, self.refusal
        spoken = metadata.get(PROTOCOL_KEY, FIRST_POD_PROTOCOL)
        if self.pod_protocol and str(spoken) != str(self.pod_protocol):
            return grpc.StatusCode.FAILED_PRECONDITION, protocol_mismatch(self.pod_protocol, spoken)
        return None

    def interceptors(self) -> "list[grpc.aio.ServerInterceptor]":
        return [_CallCheck(self)] if self.keys or self.pod_protocol else []


class _CallCheck(grpc.aio.ServerInterceptor):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        objection = self._guard.objection(dict(details.invocation_metadata or ()))
        if not objection or details.method.startswith(OPEN_METHODS):
            return await continuation(details)

        async def refuse(messages: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
            if not self._guard.pod_protocol:  # a router that a pod refuses says so once, and keeps trying
                fields = about("", outcome="unauthenticated", status=objection[0].name)
                log.info("Request refused", extra=fields)
            await context.abort(*objection)

        return grpc.stream_stream_rpc_method_handler(refuse)  # this kind fits every call, and reads nothing
