"""Asks for the API key on the router's HTTP routes."""

import contextlib

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler, Middleware

from kvrelay_core.access import Guard

_OPEN_PATHS = {"/healthz", "/readyz", "/health", "/metrics"}


def require_key(guard: Guard) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "")
        if (
            request.path in _OPEN_PATHS
            or request.method == "OPTIONS"  # a browser sends no key with a preflight
            or guard.accepts_bearer(authorization)
            or guard.accepts(request.headers.get("X-Api-Key", "").strip())
            or _is_logged_in(guard, request)
        ):
            return await handler(request)
        # A Basic challenge makes a browser ask for the API key, as a password.
        challenge = "Bearer" if request.path.startswith("/v1/") else 'Basic realm="kvrelay"'
        raise web.HTTPUnauthorized(text=guard.refusal, headers={"WWW-Authenticate": challenge})

    return check


def _is_logged_in(guard: Guard, request: web.Request) -> bool:
    """A POST must be JSON, because a browser sends its password with other sites' forms too."""
    with contextlib.suppress(ValueError):
        password = BasicAuth.decode(request.headers.get("Authorization", "")).password
        return guard.accepts(password) and (
            request.method == "GET" or request.content_type == "application/json"
        )
    return False
