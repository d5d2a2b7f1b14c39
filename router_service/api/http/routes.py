"""The HTTP routes that show how a router is doing: probes, status and metrics."""

import asyncio
from dataclasses import asdict
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_core import http, metrics, output
from kvrelay_core.version import version
from router_service.fleet.survey import Reading, Sizer, occupancy, survey
from router_service.router import Router


def routes(router: Router) -> list[web.RouteDef]:
    sizer = Sizer(router.dispatcher.settings, router.fleet.links)
    own_version = version()

    async def ready(request: web.Request) -> web.Response:
        if router.ready:
            return await http.say_ok(request)
        return web.json_response({"status": router.state}, status=503)

    async def status(request: web.Request) -> web.Response:
        pods = [pod_status(router, reading) for reading in await survey(router.fleet.links)]
        return web.json_response(
            {"model": router.model_info().name, "version": own_version, "ready": router.ready, "pods": pods}
        )

    async def export(request: web.Request) -> web.Response:
        readings, desired = await asyncio.gather(survey(router.fleet.links), sizer.counts())
        pods = [({"address": each.pod.address, "role": each.pod.role}, each) for each in readings]
        is_ready = [(labels, each.problem is None) for labels, each in pods]
        sizes = [(labels, size) for labels, each in pods if (size := _chunk_size(router, each)) is not None]
        return metrics.respond(
            [
                *router.monitor.registry.collect(),
                metrics.family("kvrelay_router_pod_ready", "1 if the pod is in use and answers.", is_ready),
                metrics.family(
                    "kvrelay_router_chunk_size", "The chunk size that a new prompt would get.", sizes
                ),
                metrics.family(
                    "kvrelay_router_desired_pods",
                    "The pods that the last minute's load needs to meet the targets.",
                    [({"role": role}, count) for role, count in desired.items()],
                ),
                *metrics.load_metrics([(labels, each.load) for labels, each in pods if each.problem is None]),
                *metrics.gateway_metrics(router.model_info().name, occupancy(readings)),
                metrics.family(
                    "kvrelay_router_dropped_log_lines_total",
                    metrics.TOTALS["dropped_log_lines"],
                    [({}, output.num_dropped_lines())],
                ),
            ]
        )

    handlers: dict[str, Handler] = {
        "/healthz": http.say_ok,
        "/readyz": ready,
        "/health": ready,
        "/status": status,
        "/metrics": export,
    }
    return [web.get(path, handler) for path, handler in handlers.items()]


def _chunk_size(router: Router, reading: Reading) -> int | None:
    in_force = reading.pod.role == "decode" and reading.problem is None
    return router.chunk_policies.current(reading.pod).size if in_force else None


def pod_status(router: Router, reading: Reading) -> dict[str, Any]:
    pod, load = reading.pod, reading.load
    return {
        "role": pod.role,
        "address": pod.address,
        "version": (pod.info and pod.info.version) or None,
        "ready": reading.problem is None,
        "error": reading.problem,
        "running": load.running,
        "waiting": load.waiting,
        "routed": len(pod.assignments),
        "backlog_tokens": load.backlog_tokens,
        "chunk_size": _chunk_size(router, reading),
        "pauses": load.pauses,
        "pages": asdict(load.pages),
        "tiers": list(map(asdict, load.tiers)),
        "lane": dict(sorted(load.lane.items())),
    }
