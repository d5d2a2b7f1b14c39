"""Asks for the API key on the router's HTTP routes."""

import contextlib
import logging
from collections.abc import Callable

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler, Middleware

from kvrelay_core.access import Guard
from kvrelay_core.logs import about
from router_service.api.http.headers import REQUEST_ID

_OPEN_PATHS = {"/healthz", "/readyz", "/health", "/metrics", "/page/style.css", "/page/icon.svg"}
_BASIC = 'Basic realm="kvrelay"'  # this challenge makes a browser ask for the API key, as a password

log = logging.getLogger(__name__)


def require_key(guard: Guard, advice_for_browsers: Callable[[], web.Response]) -> Middleware:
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
        log.info("Request refused", extra=about(request[REQUEST_ID], outcome="unauthenticated", status=401))
        if "application/xhtml+xml" in request.headers.get("Accept", ""):  # a browser's address bar
            response = advice_for_browsers()
            response.headers["WWW-Authenticate"] = _BASIC
            return response
        # The page asks for the key in a form of its own. A browser would ask again at each of its polls.
        is_script = request.path.startswith("/v1/") or "X-Requested-With" in request.headers
        challenge = "Bearer" if is_script else _BASIC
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
