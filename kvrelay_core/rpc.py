"""The gRPC set-up of every server and channel."""

import asyncio
import inspect
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay_core import access
from kvrelay_core.descriptors import Reserve, peer_of
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import MutualTls
from kvrelay_core.version import POD_PROTOCOL

POD_MESSAGE_BYTES = 1 << 30
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

T = TypeVar("T")

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", POD_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # By default the wait between attempts grows to two minutes, and channels to one address share it.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]

# gRPC tells these apart only in words. A pod that refuses a caller's certificate gives it no reason.
_HANDSHAKE_FAULTS = {
    "WRONG_VERSION_NUMBER": "the pod speaks no TLS, but its caller has --pod-tls-cert",
    r"CERTIFICATE_VERIFY_FAILED(: [^:]{3,})?": r"the pod's certificate fails against --pod-tls-ca\1",
    "Hostname Verification": "the pod's certificate lacks its caller's --pod-tls-name",
    "failed to connect.*(Socket closed|Connection reset|Broken pipe)": (
        "the pod hung up at once, as it does if its --pod-tls-ca doesn't trust its caller's --pod-tls-cert, "
        "or the caller has none"
    ),
}

# A peer that is frozen or cut off is given up within the sum of these. Threads of gRPC's own answer a ping,
# so neither a long forward nor a busy event loop delays it.
_PING_PERIOD_MS, _PING_TIMEOUT_MS = 1500, 6000


def _pings(period_ms: int, timeout_ms: int) -> list[tuple[str, int]]:
    return [
        ("grpc.keepalive_time_ms", period_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class Dialer:
    """Opens channels to pods. Every call on them needs `metadata`."""

    def __init__(self, secret: str | None = None, tls: MutualTls | None = None) -> None:
        self.metadata = (*access.bearer(secret), (access.PROTOCOL_KEY, str(POD_PROTOCOL)))
        self._tls = tls

    @property
    def generation(self) -> int:
        """A channel from before this changed would connect again with the old certificate."""
        return self._tls.generation if self._tls else 0

    def open(self, address: str) -> grpc.aio.Channel:
        # Despite its name, the last option is how long an attempt to connect may take.
        options = [
            *CHANNEL_OPTIONS,
            *_pings(_PING_PERIOD_MS, _PING_TIMEOUT_MS),
            ("grpc.min_reconnect_backoff_ms", _PING_TIMEOUT_MS),
        ]
        if not self._tls:
            return grpc.aio.insecure_channel(address, options)
        name = ("grpc.ssl_target_name_override", self._tls.name)
        return grpc.aio.secure_channel(address, self._tls.channel_credentials(), [*options, name])


def refusal(error: grpc.aio.AioRpcError) -> str | None:
    """The cause, if a call to a pod has failed because the two ends are set up differently."""
    details = error.details() or ""
    if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION):
        return details
    matches = ((re.search(pattern, details), words) for pattern, words in _HANDSHAKE_FAULTS.items())
    return next((match.expand(words) for match, words in matches if match), None)


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {refusal(error) or error.details()}"


async def try_write(context: Context, message: object) -> bool:
    """Return False if the caller has gone. A write can notice that before the handler is cancelled."""
    try:
        await context.write(message)
    except grpc.aio.InternalError:
        return False
    return True


async def abort(
    context: Context, code: grpc.StatusCode, details: str, metadata: tuple[tuple[str, str], ...]
) -> None:
    """As `context.abort`, whose error would keep the request in memory until a garbage collection."""

    def forget_frames(error: BaseException) -> None:
        error.__traceback__ = error.__context__ = None

    try:
        await context.abort(code, details, metadata)
    except grpc.aio.AbortError as error:
        asyncio.get_running_loop().call_soon(forget_frames, error)  # once it has left the handler
        raise


class Outbox(Generic[T]):
    """The messages of a client's stream. Any task may put one, which is not true of a call's `write`."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[T | None] = asyncio.Queue()

    def put(self, message: T) -> None:
        self._queue.put_nowait(message)

    def close(self) -> None:
        self._queue.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[T]:
        while (message := await self._queue.get()) is not None:
            yield message


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, flag: str) -> socket.socket:
    """As in gRPC, :: means both families, or IPv4 alone on a machine without IPv6."""
    try:
        is_dual = host == "::" and socket.has_dualstack_ipv6()
        name = "0.0.0.0" if host == "::" and not is_dual else host
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SetupError(f"cannot listen on {join_address(host, port)} (--host, {flag}): {reason}") from None


class _ReserveCheck(grpc.aio.ServerInterceptor):
    """Refuses the calls of connections in the reserve. Probes pass: a failed one would end every stream."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, refused = await continuation(details), self._reserve.peers()
        if not refused or handler is None or details.method.startswith(access.OPEN_METHODS):
            return handler
        kind = next(kind for kind in _CALL_KINDS if getattr(handler, kind))

        async def checked(request: object, context: Context) -> Any:
            """Only a handler learns who is calling, as in ipv6:%5B::1%5D:5000."""
            host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
            if host and peer_of(host.strip("[]"), int(port)) in refused:
                await context.abort(grpc.StatusCode.UNAVAILABLE, self._reserve.refuse())
            reply = getattr(handler, kind)(request, context)
            if not inspect.isasyncgen(reply):
                return await reply
            async for message in reply:
                await context.write(message)
            return None

        return handler._replace(**{kind: checked})


class Server:
    """A bound gRPC server with health checks and reflection. Add services to `grpc`, then start it."""

    def __init__(
        self, host: str, port: int, max_message_bytes: int, guard: access.Guard, *, public: bool
    ) -> None:
        options = [
            # With gRPC's default, a second server on a port would silently get half its calls.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", max_message_bytes),
            # By default, a client that pings during a silent call is cut off.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 100),
            ("grpc.http2.max_ping_strikes", 0),
            *(_pings(60_000, 60_000) if public else _pings(_PING_PERIOD_MS, _PING_TIMEOUT_MS)),
        ]
        self._reserve = Reserve()
        self._clearing: asyncio.Task[None] | None = None
        interceptors = [*guard.interceptors(), _ReserveCheck(self._reserve)]
        self.grpc = grpc.aio.server(options=options, interceptors=interceptors)
        address, credentials = join_address(host, port), guard.tls.server_credentials() if guard.tls else None
        try:
            port = (
                self.grpc.add_secure_port(address, credentials)
                if credentials
                else self.grpc.add_insecure_port(address)
            )
        except RuntimeError:
            raise SetupError(f"cannot listen on {address} (--host, --port)") from None
        self.address, self._reserve.port = join_address(host, port), port
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []

    async def start(self, services: Iterable[str], *, ready: bool) -> None:
        self._services = list(services)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflected = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(reflected, self.grpc)
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(ready)
        await self.grpc.start()
        self._clearing = asyncio.create_task(self._reserve.keep_clear())

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, grace_s: float | None = None) -> None:
        if self._clearing:
            self._clearing.cancel()
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(grace_s)
