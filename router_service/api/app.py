"""Puts the router's HTTP routes together, behind the checks that they share."""

from collections.abc import Sequence
from functools import partial

from aiohttp import web

from kvrelay_core.access import Guard
from router_service.api.anthropic import replies as anthropic_replies
from router_service.api.anthropic import routes as anthropic
from router_service.api.http import routes as monitoring
from router_service.api.http.access import require_key
from router_service.api.http.drain import shed_connections
from router_service.api.http.endpoints import Endpoints
from router_service.api.http.errors import Problem, shape_errors
from router_service.api.http.headers import REQUEST_ID, add_headers, allow_origins
from router_service.api.http.objects import JsonObject
from router_service.api.openai import model_routes
from router_service.api.openai import replies as openai_replies
from router_service.api.openai import routes as openai
from router_service.api.page import routes as page
from router_service.api.responses import routes as responses
from router_service.router import Router


def make_app(router: Router, guard: Guard, max_body_bytes: int, origins: Sequence[str]) -> web.Application:
    middlewares = [shape_errors(_error_body), require_key(guard, partial(page.page_file, "locked.html", 401))]
    app = web.Application(client_max_size=max_body_bytes, middlewares=middlewares)
    add_headers(app, router.registry.mint_request_id)
    shed_connections(app, router.admission)
    app.add_routes(monitoring.routes(router))
    endpoints = Endpoints(router)
    for api in (model_routes, openai, responses, anthropic):
        app.add_routes(api.routes(endpoints))
    allow_origins(app, origins)
    app.add_routes(page.routes(endpoints))
    return app


def _error_body(request: web.Request, problem: Problem) -> JsonObject:
    if anthropic.is_its_client(request):
        return anthropic_replies.error_body(problem) | {"request_id": request[REQUEST_ID]}
    return openai_replies.error_body(problem)
