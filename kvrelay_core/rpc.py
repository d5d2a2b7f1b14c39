"""The gRPC set-up of every server and channel."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable
from typing import Any, Generic, TypeAlias, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay_core.errors import SetupError

POD_MESSAGE_BYTES = 1 << 30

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


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {error.details()}"


async def try_write(context: Context, message: object) -> bool:
    """Return False if the caller has gone. A write can notice that before the handler is cancelled."""
    try:
        await context.write(message)
    except grpc.aio.InternalError:
        return False
    return True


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


def check_can_listen(host: str, port: int, flag: str) -> None:
    """Fail before a model loads, and with the system's reason, which gRPC would only log."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise SetupError(f"cannot listen on {join_address(host, port)} (--host, {flag}): {reason}") from None


class Server:
    """A bound gRPC server with health checks and reflection. Add services to `grpc`, then start it."""

    def __init__(self, host: str, port: int, max_message_bytes: int) -> None:
        # With gRPC's default of SO_REUSEPORT, a second server on a port would silently get half its calls.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", max_message_bytes)]
        self.grpc = grpc.aio.server(options=options)
        try:
            self.address = join_address(host, self.grpc.add_insecure_port(join_address(host, port)))
        except RuntimeError:
            raise SetupError(f"cannot listen on {join_address(host, port)} (--host, --port)") from None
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

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self.grpc.stop(grace=None)
