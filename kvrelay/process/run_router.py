"""The life of a router's process, in front of given pods or of pods that it starts itself."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from kvrelay.process import launcher
from kvrelay.process.event_loop import run_until_signal
from kvrelay.process.ports import Ports
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.draft_model import locate_draft_model
from kvrelay_core.settings import LogSettings, PodSettings, Role, RouterSettings
from router_service.fleet.registry import PodView
from router_service.request.served_model import ServedModel
from router_service.request.tracing import open_tracer
from router_service.router import Router
from router_service.server import Addresses, listen

_MAX_SECONDS_AWAY = 20

log = logging.getLogger(__name__)


def run_router(
    model: str,
    ports: Ports,
    settings: RouterSettings,
    pods: Sequence[tuple[Role, str]],
    tokenizer: str | None = None,
    revision: str | None = None,
    max_model_len: int | None = None,
) -> None:
    ports.check()
    checkpoint = open_checkpoint(
        model,
        weights=False,
        tokenizer=tokenizer,
        revision=revision,
        chat_template=settings.chat_template,
        max_model_len=max_model_len,
    )
    router = _router(checkpoint, settings, ports)

    async def serve() -> None:
        async with _listen(router, ports) as addresses, asyncio.TaskGroup() as tasks:
            await router.fleet.connect(pods, tasks)
            _announce(model, addresses, ports)

    run_until_signal(serve(), router.drain, ports.drain_seconds)


def run_local(
    model: str,
    ports: Ports,
    settings: RouterSettings,
    pod_settings: PodSettings,
    log_settings: LogSettings,
    counts: Mapping[Role, int],
) -> None:
    ports.check()
    # Download the weights before the pods start, so that there is one download and one progress bar.
    checkpoint = open_checkpoint(
        model,
        weights=True,
        own_table=not pod_settings.ngram_table,
        tokenizer=pod_settings.tokenizer,
        revision=pod_settings.revision,
        chat_template=settings.chat_template,
        max_model_len=pod_settings.max_model_len,
        mtp=pod_settings.mtp,
    )
    pod_settings = locate_draft_model(checkpoint, pod_settings)
    pod_settings = replace(
        pod_settings, tokenizer=str(checkpoint.tokenizer) if checkpoint.tokenizer else None, revision=None
    )
    # Without a secret, any program on this machine could get past --api-key by calling a pod.
    secret = ports.pod_secret or secrets.token_urlsafe()
    ports = replace(ports, pod_secret=secret)
    router = _router(checkpoint, settings, ports)
    recipe = launcher.Recipe(
        checkpoint.path, pod_settings, log_settings, ports.drain_seconds, secret, ports.pod_tls
    )

    async def serve() -> None:
        async with _listen(router, ports) as addresses:
            log.info("Starting %d prefill and %d decode pods", counts["prefill"], counts["decode"])
            with launcher.launch(recipe, counts) as pods:
                async with asyncio.TaskGroup() as tasks:
                    starts = [tasks.create_task(pod.started()) for pod in pods]
                    await router.fleet.connect(
                        [(pod.role, await start) for pod, start in zip(pods, starts, strict=True)], tasks
                    )
                    _announce(model, addresses, ports)
                    for pod, view in zip(pods, router.registry.pods, strict=True):
                        tasks.create_task(_keep_running(pod, view, router))

    run_until_signal(serve(), router.drain, ports.drain_seconds)


def _router(checkpoint: Checkpoint, settings: RouterSettings, ports: Ports) -> Router:
    model = ServedModel(checkpoint, settings.served_model_names)
    return Router(model, settings, ports.dialer(), open_tracer(model.info.name))


async def _keep_running(pod: launcher.PodProcess, view: PodView, router: Router) -> None:
    while True:
        ending, seconds_away = asyncio.ensure_future(pod.ended()), 0
        while not (await asyncio.wait([ending], timeout=1))[0]:
            seconds_away = 0 if view.info else seconds_away + 1
            if seconds_away == _MAX_SECONDS_AWAY:
                log.error("Killing the %s pod %s, which has stopped answering", pod.role, view.address)
                pod.process.kill()
        if router.admission.draining and pod.role == "prefill":  # the last requests don't need one
            return
        log.error("A %s pod ended, %s. Starting it again", pod.role, ending.result())
        address = await pod.restart()
        router.fleet.remove(view)
        view = router.fleet.add(pod.role, address)


@contextlib.asynccontextmanager
async def _listen(router: Router, ports: Ports) -> AsyncIterator[Addresses]:
    async with (
        ports.reloading_certificates(),
        listen(router, ports.host, ports.grpc, ports.http or 0, ports.guard) as addresses,
    ):
        yield addresses


def _announce(model: str, addresses: Addresses, ports: Ports) -> None:
    scheme = "https" if ports.guard.tls else "http"
    log.info("Serving %s: gRPC on %s, HTTP on %s://%s", model, addresses.grpc, scheme, addresses.http)
