"""Runs `kvrelay bench`'s workloads against several servers in turn, round after round."""

import argparse
import contextlib
import secrets
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import uvloop

from benchmarks.servers import Server
from kvrelay.bench import report
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Result, Run, Spread, Targets
from kvrelay.bench.targets import over_http
from kvrelay.bench.workloads import Driver, Workload

Heat = tuple[Workload, Sequence[str]]  # a workload, and the names of the servers that run it


@dataclass(frozen=True)
class Outcome:
    rounds: Mapping[tuple[Workload, str], list[Result]]
    memory_bytes: Mapping[str, list[int]]  # of each server: once it is warm, and after each heat

    def figures(self, workload: Workload, server: str, figure: str) -> list[float]:
        return [report.figure_of(result, figure) for result in self.rounds[workload, server]]

    def median(self, workload: Workload, server: str, figure: str) -> float:
        return statistics.median(self.figures(workload, server, figure))

    def advantage(self, workload: Workload, figure: str, ours: str, peers: Sequence[str]) -> str:
        """How many times better than the best of the peers, within each round."""
        rounds = zip(*(self.figures(workload, name, figure) for name in (ours, *peers)), strict=True)
        ratios = [min(theirs) / own if "_ms" in figure else own / max(theirs) for own, *theirs in rounds]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    def runs(self, model: str) -> list[Run]:
        """With the median of each figure."""
        results = defaultdict(list)
        for (_, server), rounds in self.rounds.items():
            results[server].append(_medians(rounds))
        return [Run(server, model, Targets(), own) for server, own in results.items()]


def _medians(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Result | Spread):
        return replace(
            first, **{name: _medians([getattr(each, name) for each in values]) for name in vars(first)}
        )
    return statistics.median(values) if isinstance(first, float) else first


def race(
    args: argparse.Namespace,
    model: str,
    starts: Mapping[str, contextlib.AbstractContextManager[Server]],
    heats: Sequence[Heat],
) -> Outcome:
    """All servers stay up, and one works at a time. Each gets the same prompts in a round."""
    rounds = defaultdict[tuple[Workload, str], list[Result]](list)
    memory_bytes = defaultdict[str, list[int]](list)
    prompts = Prompts(model, secrets.randbits(63))

    async def run() -> None:
        async with contextlib.AsyncExitStack() as stack:
            servers, drivers = {name: stack.enter_context(start) for name, start in starts.items()}, {}

            def note_memory() -> None:
                for name, server in servers.items():
                    memory_bytes[name].append(server.memory_bytes())

            for name, server in servers.items():
                target = await stack.enter_async_context(over_http(server.url))
                await target.model()
                drivers[name] = Driver(target, prompts)
                if error := await drivers[name].warm_up():
                    raise RuntimeError(f"{name}: {error}")
            note_memory()
            for number in range(args.rounds):
                for workload, names in heats:
                    seed = secrets.randbits(63)
                    for name in names[:: -1 if number % 2 else 1]:
                        prompts.random.seed(seed)
                        result = await drivers[name].run(workload)
                        if result.failed:
                            raise RuntimeError(f"{name}, {workload}: {result.first_error}")
                        print(
                            f"Round {number + 1}, {workload.name}, {name}: {result.seconds:.1f} s",
                            file=sys.stderr,
                        )
                        rounds[workload, name].append(result)
                    note_memory()

    uvloop.run(run())
    return Outcome(rounds, memory_bytes)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown."""
    for row in (headings, ["---"] * len(headings), *rows):
        print(
            "|",
            " | ".join(report.number(cell) if isinstance(cell, float) else str(cell) for cell in row),
            "|",
        )
    print(flush=True)
