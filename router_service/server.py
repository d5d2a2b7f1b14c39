"""Runs a router behind its gRPC and HTTP ports."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kvrelay_core import http, rpc
from kvrelay_core.access import Guard
from router_service.api import vllm
from router_service.api.app import make_app
from router_service.api.grpc import servicer
from router_service.identity import introduce
from router_service.router import Router

# Far more than any context holds, so that an over-long prompt is told its limit in tokens.
_MAX_REQUEST_BYTES = 16 << 20
_LAST_WRITES_S = 1.0


@dataclass(frozen=True)
class Addresses:
    grpc: str
    http: str


@contextlib.asynccontextmanager
async def listen(
    router: Router, host: str, port: int, http_port: int, guard: Guard
) -> AsyncIterator[Addresses]:
    """The router is alive from here on, and ready once it has a decode pod."""
    introduce(router)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(router.monitor.tracer.close)
        server = rpc.Server(host, port, _MAX_REQUEST_BYTES, guard, public=True)
        services = [servicer.add_service(router, server.grpc), *vllm.add_service(router, server.grpc)]
        await server.start(services, ready=False)
        stack.push_async_callback(server.stop, _LAST_WRITES_S)
        stack.callback(asyncio.create_task(_follow_readiness(router, server)).cancel)

        app = make_app(router, guard, _MAX_REQUEST_BYTES, router.dispatcher.settings.cors_origins)
        yield Addresses(
            server.address, await stack.enter_async_context(http.listen(app, host, http_port, guard.tls))
        )


async def _follow_readiness(router: Router, server: rpc.Server) -> None:
    ready = False
    while not router.admission.draining:
        if ready == router.ready:
            await router.fleet.next_change()
        else:
            ready = router.ready
            await server.set_ready(ready)
    # This tells clients to connect anew, and lets their calls run on until `listen` stops it for good.
    await server.stop(grace_s=86400)
