"""The HTTP set-up of routers and pods."""

import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from kvrelay_core.access import Tls
from kvrelay_core.rpc import bind, join_address


@contextlib.asynccontextmanager
async def listen(app: web.Application, host: str, port: int, tls: Tls | None = None) -> AsyncIterator[str]:
    """Yield the address. A handler is cancelled when its client disconnects."""
    logging.getLogger("aiohttp.server").addFilter(_shorten_bad_http)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    try:
        listener, context = bind(host, port, "--http-port"), tls.ssl_context() if tls else None
        await web.SockSite(runner, listener, backlog=1024, ssl_context=context).start()
        yield join_address(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


async def say_ok(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


def _shorten_bad_http(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = "A client sent the HTTP port something other than HTTP/1. gRPC clients want --port"
        record.args = record.exc_info = None
    # A body that can't be decoded has had its 400.
    return not (record.exc_info and isinstance(record.exc_info[1], web.RequestPayloadError))
