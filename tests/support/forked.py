"""Pods as real processes that start in a moment, as forks of one that has done the imports."""

import asyncio
import contextlib
import multiprocessing
import threading
from types import SimpleNamespace

from kvrelay.process.ports import Ports
from kvrelay.process.run_pod import run_pod
from kvrelay_core.settings import LogSettings
from pod_engine.execution.runner import Runner
from support.engine import pod_settings

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "decode_service.servicer",
        "prefill_service.servicer",
        "kvtransfer.opening",
        "pod_engine.serving.server",
        "kvrelay.process.run_pod",
    ]
)


@contextlib.asynccontextmanager
async def forked_pod(role, folder, hangs_at=None, **settings):
    """With `hangs_at`, its engine stops for good before a step of a choice that has so many tokens."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_run, args=(role, str(folder), pod_settings(**settings), hangs_at, theirs)
    )
    process.start()
    theirs.close()
    try:
        yield SimpleNamespace(role=role, address=await asyncio.to_thread(ours.recv), kill=process.kill)
    finally:
        process.kill()
        process.join()


def _run(role, folder, settings, hangs_at, pipe):
    run = Runner.run

    def run_or_hang(runner, plan):
        if any(span.sequence.num_generated >= hangs_at for span in plan.spans):
            threading.Event().wait()
        return run(runner, plan)

    if hangs_at:
        Runner.run = run_or_hang
    run_pod(role, folder, settings, Ports("127.0.0.1", 0, None, 0, None), LogSettings(), pipe.send)
