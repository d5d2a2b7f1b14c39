"""The life of a router's process, in front of given pods or of pods that it starts itself."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay import launcher
from kvrelay.event_loop import run_until_signal
from kvrelay_core import rpc
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings, Role, RouterSettings
from router_service.router import Router
from router_service.served_model import ServedModel
from router_service.server import Addresses, listen

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int

    def check(self) -> None:
        if self.grpc == self.http != 0:
            raise SetupError(f"--port and --http-port are both {self.grpc}; they must differ")
        rpc.check_can_listen(self.host, self.grpc, "--port")
        rpc.check_can_listen(self.host, self.http, "--http-port")


def run_router(model: str, ports: Ports, settings: RouterSettings, pods: Sequence[tuple[Role, str]]) -> None:
    ports.check()
    served = ServedModel(open_checkpoint(model, weights=False))

    async def serve() -> None:
        router = Router(served, settings)
        async with (
            listen(router, ports.host, ports.grpc, ports.http) as addresses,
            asyncio.TaskGroup() as tasks,
        ):
            await router.connect(pods, tasks)
            _announce(model, addresses)

    run_until_signal(serve())


def run_local(
    model: str, ports: Ports, settings: RouterSettings, pod_settings: PodSettings, counts: Mapping[Role, int]
) -> None:
    ports.check()
    # Here, so that there is one download and one progress bar.
    checkpoint = open_checkpoint(model, weights=True, own_table=not pod_settings.ngram_table)
    served = ServedModel(checkpoint)

    async def serve() -> None:
        router = Router(served, settings)
        async with listen(router, ports.host, ports.grpc, ports.http) as addresses:
            log.info("Starting %d prefill and %d decode pods", counts["prefill"], counts["decode"])
            with launcher.launch(checkpoint.folder, pod_settings, counts) as pods:
                async with asyncio.TaskGroup() as tasks:
                    starts = [tasks.create_task(pod.started()) for pod in pods]
                    await router.connect([await start for start in starts], tasks)
                    _announce(model, addresses)
                    await launcher.watch_pods(pods)

    run_until_signal(serve())


def _announce(model: str, addresses: Addresses) -> None:
    log.info("Serving %s: gRPC on %s, HTTP on http://%s", model, addresses.grpc, addresses.http)
