"""The headers that a reply has whatever its route: its request's id, when to retry, and CORS."""

from collections.abc import Callable, Sequence

import aiohttp_cors
from aiohttp import web
from aiohttp.typedefs import Handler

REQUEST_ID = web.RequestKey("request_id", str)
_ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read the first, and Anthropic's the second
_PREFLIGHT_MAX_AGE_S = 600


def add_headers(app: web.Application, mint_id: Callable[[], str]) -> None:
    @web.middleware
    async def name(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[REQUEST_ID] = mint_id()
        return await handler(request)

    async def add(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(dict.fromkeys(_ID_HEADERS, request.get(REQUEST_ID) or mint_id()))
        if response.status == 503:
            response.headers.setdefault("Retry-After", "1")

    app.middlewares.insert(0, name)
    app.on_response_prepare.append(add)


def allow_origins(app: web.Application, origins: Sequence[str]) -> None:
    """Let those origins' pages call the routes that the app has so far. They get no browser's password."""
    if not origins:
        return
    options = aiohttp_cors.ResourceOptions(  # type: ignore[no-untyped-call]
        allow_headers="*", expose_headers=(*_ID_HEADERS, "Retry-After"), max_age=_PREFLIGHT_MAX_AGE_S
    )
    cors = aiohttp_cors.setup(app, defaults=dict.fromkeys(origins, options))
    for route in list(app.router.routes()):
        cors.add(route)
