"""The router's HTTP routes: liveness, readiness and the state of each pod."""

import asyncio
from dataclasses import asdict
from typing import Any

from aiohttp import web

from kvrelay_core.errors import UnavailableError
from router_service.links import PodLink
from router_service.registry import PodView
from router_service.router import Router


def make_app(router: Router) -> web.Application:
    async def alive(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(request: web.Request) -> web.Response:
        if router.ready:
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no decode pod is ready"}, status=503)

    async def status(request: web.Request) -> web.Response:
        pods = await asyncio.gather(*(_pod_status(pod, link) for pod, link in router.links.items()))
        return web.json_response({"model": router.model_info().name, "ready": router.ready, "pods": pods})

    app = web.Application()
    routes = {"/healthz": alive, "/readyz": ready, "/health": ready, "/status": status}
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app


async def _pod_status(pod: PodView, link: PodLink) -> dict[str, Any]:
    """Asks the pod, because its last report may be a step old."""
    try:
        load = await link.current_load() if pod.info else pod.load
        problem = pod.problem
    except UnavailableError as error:
        load, problem = pod.load, str(error)
    return {
        "role": pod.role,
        "address": pod.address,
        "ready": problem is None,
        "error": problem,
        "running": load.running,
        "waiting": load.waiting,
        "routed": len(pod.assignments),
        "backlog_tokens": load.backlog_tokens,
        "pauses": load.pauses,
        "pages": asdict(load.pages),
        "lane": dict(sorted(load.lane.items())),
    }
