"""The HTTP set-up of routers and pods."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from kvrelay_core.descriptors import Reserve
from kvrelay_core.rpc import bind, join_address
from kvrelay_core.tls import Tls

_BACKLOG = 1024
_RETRY_S = 0.005


@contextlib.asynccontextmanager
async def listen(app: web.Application, host: str, port: int, tls: Tls | None = None) -> AsyncIterator[str]:
    """Yield the address. A handler is cancelled when its client disconnects."""
    logging.getLogger("aiohttp.server").addFilter(_shorten_bad_http)
    reserve = Reserve()
    app.middlewares.insert(0, _refuse_in(reserve))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    assert runner.server
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        listener = stack.enter_context(bind(host, port, "--http-port"))
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        reserve.port = listener.getsockname()[1]
        for work in (_accept(listener, runner.server, tls, reserve), reserve.keep_clear()):
            task = asyncio.create_task(work)
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
        yield join_address(host, reserve.port)


async def _accept(listener: socket.socket, server: web.Server, tls: Tls | None, reserve: Reserve) -> None:
    """Leaves a burst in the backlog until each client can be answered. uvloop's own server drops them."""
    loop = asyncio.get_running_loop()

    async def hand_over(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # a TLS handshake has failed
            await loop.connect_accepted_socket(server, connection, ssl=tls.ssl_context if tls else None)

    async with asyncio.TaskGroup() as handshakes:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # the client has left, or another port took the last descriptor
                await asyncio.sleep(_RETRY_S)
                continue
            handshakes.create_task(hand_over(connection))
            while not reserve.has_room():  # noqa: ASYNC110 (no event says that a descriptor is free)
                await asyncio.sleep(_RETRY_S)


def _refuse_in(reserve: Reserve) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.get_extra_info("socket")
        if connection is None or connection.fileno() not in reserve.descriptors:
            return await handler(request)
        if request.method in ("GET", "HEAD"):  # brief, and a failed liveness probe would end every stream
            response = await handler(request)
        else:
            error = {"message": reserve.refuse(), "type": "server_error", "param": None, "code": None}
            response = web.json_response({"error": error}, status=503, headers={"Retry-After": "1"})
        response.force_close()
        return response

    return check


async def say_ok(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


def _shorten_bad_http(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = "A client sent the HTTP port something other than HTTP/1. gRPC clients want --port"
        record.args = record.exc_info = None
    # A body that can't be decoded has had its 400.
    return not (record.exc_info and isinstance(record.exc_info[1], web.RequestPayloadError))
