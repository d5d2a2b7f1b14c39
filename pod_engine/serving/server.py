"""The ports of either kind of pod: gRPC, through which routers watch it, and HTTP for probes and metrics."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

import grpc
from aiohttp import web

from kvrelay_core import http, metrics, output, rpc
from kvrelay_core.access import Guard
from kvrelay_core.build_info import build_info
from kvrelay_core.errors import SetupError
from kvrelay_core.report import Load
from kvrelay_core.tiers import FetchRequest
from kvrelay_core.tokenizer import load_tokenizer
from kvrelay_core.tokenizer_digest import Digest, digest_of
from kvrelay_core.version import version
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from pod_engine.serving.pod import Pod

# A long chunk keeps the engine from its commands. The load that it published before that chunk then stands.
_LOAD_WAIT_S = 0.5

log = logging.getLogger(__name__)


class PodServicer(pod_pb2_grpc.PodServicer):
    def __init__(self, pod: Pod) -> None:
        self._pod = pod

    async def Watch(self, request: pod_pb2.WatchRequest, context: rpc.Context) -> None:  # type: ignore[override]
        async with contextlib.aclosing(self._pod.watch()) as reports:
            async for report in reports:
                if not await rpc.try_write(context, to_proto(pod_pb2.Report, report)):
                    return

    async def GetLoad(self, request: pod_pb2.GetLoadRequest, context: rpc.Context) -> pod_pb2.Load:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._pod.caught_up(), _LOAD_WAIT_S)
        return to_proto(pod_pb2.Load, _current_load(self._pod, with_traffic=request.with_traffic))

    async def Fetch(self, request: pod_pb2.FetchRequest, context: rpc.Context) -> None:  # type: ignore[override]
        fetch, tiers = from_proto(FetchRequest, request), self._pod.tiers
        if not tiers or not fetch.namespace or fetch.namespace != self._pod.info.peer_namespace:
            reason = "it runs without --peer-cache, or with another model, settings or kernels"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        async for piece in tiers.pieces(fetch.keys):
            if not await rpc.try_write(context, to_proto(pod_pb2.Piece, piece)):
                return


def _current_load(pod: Pod, *, with_traffic: bool = False) -> Load:
    load = pod.load_with_counters(with_traffic=with_traffic)
    return replace(load, totals={**load.totals, "dropped_log_lines": output.num_dropped_lines()})


def http_app(pod: Pod, listening: asyncio.Event) -> web.Application:
    """`listening` is set once the gRPC port is open. The probes are for callers that can't do mutual TLS."""

    async def ready(request: web.Request) -> web.Response:
        if listening.is_set() and not pod.draining.is_set():
            return await http.say_ok(request)
        return web.json_response({"status": "draining" if pod.draining.is_set() else "starting"}, status=503)

    async def export(request: web.Request) -> web.Response:
        load, page_size = _current_load(pod), pod.info.identity.page_size
        occupancy = metrics.Occupancy(
            load.running, load.waiting, load.pages.held * page_size, load.pages.total * page_size
        )
        return metrics.respond(
            [
                build_info(),
                *pod.meters.registry.collect(),
                *metrics.load_metrics([({"role": pod.info.role}, load)]),
                *metrics.gateway_metrics(pod.checkpoint.name, occupancy),
            ]
        )

    app = web.Application()
    app.add_routes([web.get("/health", http.say_ok), web.get("/ready", ready), web.get("/metrics", export)])
    return app


def _tokenizer_digest(pod: Pod) -> Digest:
    """Only grammars use a pod's tokenizer. So a prefill pod's doesn't count, and any may be absent."""
    if pod.info.role != "decode":
        return {}
    try:
        return digest_of(load_tokenizer(pod.checkpoint.tokenizer_files))
    except SetupError as error:
        log.warning(
            "Routers can't check their tokenizer against this pod's, and grammars will fail: %s", error
        )
        return {}


async def serve_pod(
    pod: Pod,
    host: str,
    port: int,
    add_service: Callable[[Pod, grpc.aio.Server], str],
    on_ready: Callable[[str], None],
    guard: Guard,
) -> None:
    """Serve until cancelled. `add_service` returns the service's name, and `on_ready` gets the address."""
    pod.info = replace(pod.info, version=version(), tokenizer=_tokenizer_digest(pod))
    server = rpc.Server(host, port, rpc.POD_MESSAGE_BYTES, guard, public=False)
    pod_pb2_grpc.add_PodServicer_to_server(PodServicer(pod), server.grpc)
    services = [pod_pb2.DESCRIPTOR.services_by_name["Pod"].full_name, add_service(pod, server.grpc)]
    async with asyncio.TaskGroup() as tasks:
        if pod.tiers:
            await pod.tiers.start()
            tasks.create_task(pod.tiers.run())
        tasks.create_task(pod.run())
        await pod.caught_up()
        await server.start(services, ready=True)
        try:
            on_ready(server.address)
            await pod.draining.wait()
            await server.set_ready(False)
            await asyncio.Future()
        finally:
            await server.stop()
