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
_ENOUGH = 0.9  # a fleet meets the targets if this share of its requests do


def run(args: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    traffic = importlib.import_module("support.sim_traffic")
    goodputs, fleets = [], []
    for count, seconds in _SECONDS.items():
        for name, workload in traffic.WORKLOADS.items():
            turns, title = workload.turns(count, seconds, args.seed), f"{name}, {count}+{count}"
            serve = functools.cache(functools.partial(traffic.serve, workload, turns))
            by_cost = serve(count, count)
            fixed = [serve(count, count, threshold).on_target for threshold in _THRESHOLDS]
            shares = [f"{share:.1%}" for share in (by_cost.on_target, *fixed)]
            goodputs.append([title, len(turns), *shares, f"{by_cost.on_target / max(fixed):.2f}"])
            fleets.append([title, *_judge_fleet(serve, *by_cost.desired)])
            print(goodputs[-1], fleets[-1], file=sys.stderr)
    print_table(["On target", "Requests", "By cost", *map(str, _THRESHOLDS), "Cost over the best"], goodputs)
    print_table(["Load", "Desired", "On target there", "Best with two pods fewer", "Verdict"], fleets)


def _judge_fleet(serve: Any, num_prefill: int, num_decode: int) -> list[str]:
    share = serve(num_prefill, num_decode).on_target
    smaller = [(num_prefill - fewer, num_decode - 2 + fewer) for fewer in range(3)]
    best = max((serve(*fleet).on_target for fleet in smaller if min(fleet) > 0), default=None)
    verdict = "too few" if share < _ENOUGH else "too many" if best and best >= _ENOUGH else "right"
    return [f"{num_prefill}+{num_decode}", f"{share:.1%}", "" if best is None else f"{best:.1%}", verdict]
