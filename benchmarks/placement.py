"""Placement by cost against fixed thresholds, and `desired_pods` against smaller fleets, in simulation."""

import argparse
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from benchmarks.race import print_table

_THRESHOLDS = (0, 64, 256, 1024)
_SECONDS = {1: 60, 4: 30, 16: 20}  # of simulated traffic, by the pods of each role
_ENOUGH = 0.95  # a fleet meets the targets if this share of its requests do, which is what sizing aims for


def run(args: argparse.Namespace) -> None:
    names = _traffic().WORKLOADS
    cases = [measure(name, count, args.seed) for count in _SECONDS for name in names]
    headings = ["On target", "Requests", "By cost", *map(str, _THRESHOLDS), "Cost over the best"]
    print_table(headings, [goodput for goodput, _ in cases])
    headings = ["Load", "Desired", "On target there", "Best with two pods fewer", "Verdict"]
    print_table(headings, [fleet for _, fleet in cases])


def measure(name: str, count: int, seed: int) -> tuple[list[str], list[str]]:
    """A row of each table, for a workload that about fills `count` pods of each role."""
    workload, title = _traffic().WORKLOADS[name], f"{name}, {count}+{count}"
    turns = workload.turns(count, _SECONDS[count], seed)
    serve = functools.cache(functools.partial(_traffic().serve, workload, turns))
    by_cost = serve(count, count)
    fixed = [serve(count, count, threshold).on_target for threshold in _THRESHOLDS]
    shares = [f"{share:.1%}" for share in (by_cost.on_target, *fixed)]
    return (
        [title, str(len(turns)), *shares, f"{by_cost.on_target / max(fixed):.2f}"],
        [title, *_judge_fleet(serve, *by_cost.desired)],
    )


@functools.cache
def _traffic() -> Any:
    """The simulation lives with the tests."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    return importlib.import_module("support.sim_traffic")


def _judge_fleet(serve: Any, num_prefill: int, num_decode: int) -> list[str]:
    share = serve(num_prefill, num_decode).on_target
    smaller = [(num_prefill - fewer, num_decode - 2 + fewer) for fewer in range(3)]
    best = max((serve(*fleet).on_target for fleet in smaller if min(fleet) > 0), default=None)
    verdict = "too few" if share < _ENOUGH else "too many" if best and best >= _ENOUGH else "right"
    return [f"{num_prefill}+{num_decode}", f"{share:.1%}", "" if best is None else f"{best:.1%}", verdict]
