"""The live page's files, and the two things that it asks for: the router's state, and an answer."""

import time
from functools import partial
from importlib import resources
from pathlib import PurePath

from aiohttp import web

from router_service.api.http.endpoints import Endpoints
from router_service.api.http.routes import pod_status
from router_service.api.openai import routes as openai
from router_service.api.page.conditions import condition
from router_service.api.page.progress import stream_progress
from router_service.fleet.survey import survey
from router_service.request.monitor import RECENT_SECONDS

_FILES = resources.files(__package__) / "static"
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".svg": "image/svg+xml", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes(endpoints: Endpoints) -> list[web.RouteDef]:
    router, monitor = endpoints.router, endpoints.router.monitor

    async def state(request: web.Request) -> web.Response:
        readings, now = await survey(router.fleet.links), time.monotonic()
        reply = {
            "model": router.model_info().name,
            "draining": router.admission.draining,
            "pods": [pod_status(router, each) | condition(each.problem) for each in readings],
            "span": RECENT_SECONDS,
            "first_token": monitor.first_token.recent(now),
            "token_gap": monitor.token_gap.recent(now),
        }
        return web.json_response(reply, headers={"Cache-Control": "no-store"})

    async def file(name: str, request: web.Request) -> web.Response:
        return page_file(name)

    names = [each.name for each in _FILES.iterdir() if not each.name.endswith(".html")]
    return [
        web.get("/", partial(file, "index.html")),
        *(web.get(f"/page/{name}", partial(file, name)) for name in names),
        web.get("/page/state", state),
        *openai.routes(endpoints, "/page", partial(stream_progress, router)),
    ]


def page_file(name: str, status: int = 200) -> web.Response:
    text, content_type = (_FILES / name).read_text("utf-8"), _CONTENT_TYPES[PurePath(name).suffix]
    return web.Response(text=text, status=status, content_type=content_type, headers=_HEADERS)
