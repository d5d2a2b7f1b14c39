"""The life of a pod's process: load the model, then serve until told to stop."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial

from kvrelay.process.event_loop import run_until_signal
from kvrelay.process.followers import start_followers
from kvrelay.process.ports import Ports
from kvrelay_core import http, output
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.draft_model import locate_draft_model
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.settings import LogSettings, PodSettings, Role
from kvrelay_core.version import POD_PROTOCOL, version

log = logging.getLogger(__name__)


def run_pod(
    role: Role,
    model: str,
    settings: PodSettings,
    ports: Ports,
    logs: LogSettings,
    on_ready: Callable[[str], None] = lambda address: None,
) -> None:
    ports.check()
    checkpoint = open_checkpoint(
        model,
        weights=True,
        own_table=not settings.ngram_table,
        tokenizer=settings.tokenizer,
        revision=settings.revision,
        max_model_len=settings.max_model_len,
        mtp=settings.mtp,
    )
    settings = locate_draft_model(checkpoint, settings)
    if settings.transfer == "nixl":
        _confine_ucx(ports.host)
        if ports.pod_tls:
            log.warning(
                "--pod-tls-cert does not cover NIXL: its ports let anyone in, and carry pages in the clear"
            )
    # These take seconds to import, so they come after the quick checks.
    from kvtransfer.opening import check_transport
    from kvtransfer.tiers.opening import check_tiers
    from pod_engine.loading.loader import check_settings

    check_settings(checkpoint, settings)
    check_transport(settings)
    check_tiers(settings)
    with start_followers(role, checkpoint, settings, logs) as followers:
        followers.exit_if_one_ends()
        _load_and_serve(role, checkpoint, settings, ports, followers.ranks, on_ready)


def _confine_ucx(host: str) -> None:
    """NIXL's library listens on every interface unless it is told otherwise. The ranks inherit this."""
    if ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


def _load_and_serve(
    role: Role,
    checkpoint: Checkpoint,
    settings: PodSettings,
    ports: Ports,
    ranks: Ranks,
    on_ready: Callable[[str], None],
) -> None:
    from decode_service import servicer as decode
    from kvtransfer.opening import open_transport
    from kvtransfer.tiers.opening import open_tiers
    from pod_engine.loading.loader import load_model
    from pod_engine.serving.loop_watch import exit_if_loop_hangs
    from pod_engine.serving.pod import Pod
    from pod_engine.serving.server import http_app, serve_pod
    from prefill_service import servicer as prefill

    loaded = load_model(checkpoint, settings, ranks, exports=role == "prefill")
    pod = Pod(role, loaded)
    transport = open_transport(role, settings, loaded.stores, pod.context.device, ranks)
    listening = asyncio.Event()
    open_tiers(pod, loaded, settings, transport, ports.dialer())

    def announce(address: str) -> None:
        listening.set()
        log.info("This is kvrelay %s, with pod protocol %d", version(), POD_PROTOCOL)
        log.info("Listening on %s: %s", address, loaded.description)
        exit_if_loop_hangs()
        on_ready(address)

    async def serve() -> None:
        add_service = (
            partial(prefill.add_service, transport=transport)
            if role == "prefill"
            else partial(decode.add_service, transport=transport, dialer=ports.dialer())
        )
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(ports.reloading_certificates())
            if ports.http is not None:
                app = http_app(pod, listening)
                address = await stack.enter_async_context(http.listen(app, ports.host, ports.http))
                log.info("Metrics are at http://%s/metrics", address)
            await serve_pod(pod, ports.host, ports.grpc, add_service, announce, ports.pod_guard())

    try:
        run_until_signal(serve(), pod.drain, ports.drain_seconds)
    finally:
        # Python can't shut down under a thread that is still in a kernel.
        if pod.thread.is_running:
            if error := sys.exception():
                log.error("%s", error)
            output.exit_now(bool(error))


def run_supervised_pod(
    role: Role, model: str, settings: PodSettings, ports: Ports, logs: LogSettings
) -> None:
    """Under `kvrelay serve`: report how the start went in one line of JSON, and never outlive the parent."""

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # the parent writes nothing, so this returns when it has gone
        os.kill(os.getpid(), signal.SIGTERM)

    def report(**outcome: str) -> None:
        print(json.dumps(outcome), flush=True)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        run_pod(role, model, settings, ports, logs, lambda address: report(address=address))
    except SetupError as error:
        report(error=str(error))
        sys.exit(1)
