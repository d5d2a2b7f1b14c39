"""Runs a router behind its gRPC and HTTP ports."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from kvrelay_core import rpc
from kvrelay_core.errors import SetupError
from router_service import grpc_api, http_api
from router_service.router import Router

# Far more than any context holds, so that an over-long prompt is told its limit in tokens.
_MAX_REQUEST_BYTES = 64 << 20


@dataclass(frozen=True)
class Addresses:
    grpc: str
    http: str


@contextlib.asynccontextmanager
async def listen(router: Router, host: str, port: int, http_port: int) -> AsyncIterator[Addresses]:
    """The router is alive from here on, and ready once it has a decode pod."""
    async with contextlib.AsyncExitStack() as stack:
        server = rpc.Server(host, port, _MAX_REQUEST_BYTES)
        await server.start([grpc_api.add_service(router, server.grpc)], ready=False)
        stack.push_async_callback(server.stop)
        stack.callback(asyncio.create_task(_follow_readiness(router, server)).cancel)

        logging.getLogger("aiohttp.server").addFilter(_shorten_bad_http)
        http = web.AppRunner(http_api.make_app(router), access_log=None, shutdown_timeout=1)
        await http.setup()
        stack.push_async_callback(http.cleanup)
        try:
            await web.TCPSite(http, host, http_port).start()
        except OSError as error:
            address = rpc.join_address(host, http_port)
            raise SetupError(f"cannot listen on {address} (--host, --http-port): {error.strerror}") from None
        yield Addresses(server.address, rpc.join_address(host, http.addresses[0][1]))


def _shorten_bad_http(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = "A client sent the HTTP port something other than HTTP/1. gRPC clients want --port"
        record.args = record.exc_info = None
    return True


async def _follow_readiness(router: Router, server: rpc.Server) -> None:
    ready = False
    while await router.changed.wait():
        router.changed.clear()
        if ready != router.ready:
            ready = router.ready
            await server.set_ready(ready)
