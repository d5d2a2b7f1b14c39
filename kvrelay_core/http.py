"""The HTTP set-up of routers and pods."""

import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from kvrelay_core.access import Tls
from kvrelay_core.errors import SetupError
from kvrelay_core.rpc import join_address


@contextlib.asynccontextmanager
async def listen(app: web.Application, host: str, port: int, tls: Tls | None = None) -> AsyncIterator[str]:
    """Yield the address. A handler is cancelled when its client disconnects."""
    logging.getLogger("aiohttp.server").addFilter(_shorten_bad_http)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner, host, port, backlog=1024, ssl_context=tls.ssl_context() if tls else None
            ).start()
        except OSError as error:
            address = join_address(host, port)
            raise SetupError(f"cannot listen on {address} (--host, --http-port): {error.strerror}") from None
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
