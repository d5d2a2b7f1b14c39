"""Has HTTP clients leave a draining router, so that their next connection goes to another."""

import asyncio
import weakref

from aiohttp import web
from aiohttp.typedefs import Handler

from router_service.request.admission import Admission

IS_STRAGGLER = web.RequestKey("is_straggler", bool)


def shed_connections(app: web.Application, admission: Admission) -> None:
    known = weakref.WeakSet["asyncio.Task[None]"]()  # a connection's task serves all of its requests

    @web.middleware
    async def note(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not admission.draining:
            known.add(request.task)
        request[IS_STRAGGLER] = request.task in known
        return await handler(request)

    async def close_after(request: web.Request, response: web.StreamResponse) -> None:
        if admission.draining:
            response.headers["Connection"] = "close"
            response.force_close()

    app.middlewares.append(note)
    app.on_response_prepare.append(close_after)
