"""Runs a list of workloads against one server, with a progress bar, and prints the outcome."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvrelay.bench import report
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Result, Run, Targets
from kvrelay.bench.targets import Target
from kvrelay.bench.workloads import Driver, Workload
from kvrelay_core.errors import SetupError


@dataclass(frozen=True)
class Plan:
    workloads: list[Workload]
    targets: Targets
    label: str
    tokenizer: str | None
    seed: int


def sweep(workloads: Sequence[Workload], rates: Sequence[float]) -> list[Workload]:
    return [
        replace(each, rate=rate)
        for each in workloads
        for rate in (rates if each.name == "poisson" else [None])
    ]


def measure(server: contextlib.AbstractAsyncContextManager[Target], plan: Plan) -> Run:
    """After Ctrl-C the run has only the workloads that finished. If none did, the interrupt is raised."""
    model = ""
    results: list[Result] = []

    async def run() -> None:
        nonlocal model
        async with server as target:
            model = await target.model()
            driver = Driver(target, Prompts(plan.tokenizer or model, plan.seed), plan.targets)
            if error := await driver.warm_up():
                raise SetupError(f"the server failed a first small request: {error}")
            columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
            # It may share the server's cores, so it redraws seldom.
            with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
                for workload in plan.workloads:
                    title = workload.name + (f" {workload.rate:g}/s" if workload.rate else "")
                    driver.on_request_end = functools.partial(
                        progress.advance, progress.add_task(title, total=workload.num_awaited)
                    )
                    results.append(await driver.run(workload))

    try:
        uvloop.run(run())
    except KeyboardInterrupt:
        if not results:
            raise
    return Run(plan.label, model, plan.targets, results)


def show(runs: Sequence[Run]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(*report.tables(runs))
    for targets in dict.fromkeys(run.targets for run in runs):
        whose = ", ".join(run.label for run in runs if run.targets == targets)
        limits = f"first token within {targets.first_token_ms:g} ms, p99 gap within {targets.gap_ms:g} ms"
        console.print(f"Goodput of {whose}: {limits}.")
    for note in report.size_notes(runs):
        console.print(note)
    for run in runs:
        for each in run.results:
            if each.failed:
                count = f"{each.failed} of {each.requests} failed"
                console.print(f"{run.label}, {each.title}: {count}. The first: {each.first_error}")
