"""What the default split costs against one colocated pod, and what it buys for live streams."""

import argparse
import statistics
from dataclasses import replace

from benchmarks import servers
from benchmarks.race import Outcome, print_table, race
from benchmarks.serving import BATCH, COLOCATED, FIGURES, PROMPT, SINGLE, SPLIT, STALL, title

_REMOTE = "kvrelay split, always remote"
# The stall workload's streams with no prompt beside them. Their gaps are idle decode steps.
_IDLE = replace(BATCH, requests=STALL.requests, prompt_tokens=32, output_tokens=64)


def run(args: argparse.Namespace) -> None:
    starts = {
        COLOCATED: servers.kvrelay("serve", args.model, "--prefill-pods=0"),
        SPLIT: servers.kvrelay("serve", args.model),
        _REMOTE: servers.kvrelay("serve", args.model, "--local-prefill-tokens=0"),
    }
    workloads, sides = [PROMPT, SINGLE, BATCH], [COLOCATED, SPLIT]
    heats = [(PROMPT, list(starts)), *((workload, sides) for workload in (SINGLE, BATCH, _IDLE, STALL))]
    outcome = race(args, args.model, starts, heats)

    print(f"{args.model}, medians of {args.rounds} rounds")
    rows: list[list[object]] = []
    for workload in workloads:
        figure = FIGURES[workload.name]
        medians = (outcome.median(workload, name, figure) for name in sides)
        rows.append([title(workload), *medians, outcome.advantage(workload, figure, SPLIT, [COLOCATED])])
    figure, pinned = FIGURES[PROMPT.name], [COLOCATED, _REMOTE]
    ratio = outcome.advantage(PROMPT, figure, _REMOTE, [COLOCATED])
    rows.append(
        ["The prompt, always remote", *(outcome.median(PROMPT, name, figure) for name in pinned), ratio]
    )
    rows.append(
        ["Beside long prompts, p99 gap in idle steps", *(_stall(outcome, name) for name in sides), ""]
    )
    for when, index in {
        "once warm": 0,
        "after those three workloads": len(workloads),
        "at the end": -1,
    }.items():
        colocated, split = (outcome.memory_bytes[name][index] / 1e6 for name in sides)
        rows.append([f"PSS {when}, MB", colocated, split, f"{split / colocated:.2f}x"])
    print_table(["Workload", "Colocated", "Split", "Ratio"], rows)


def _stall(outcome: Outcome, server: str) -> str:
    gaps, steps = outcome.figures(STALL, server, "gap_ms.p99"), outcome.figures(_IDLE, server, "gap_ms.p50")
    ratio = statistics.median(gap / step for gap, step in zip(gaps, steps, strict=True))
    return f"{ratio:.1f} ({statistics.median(gaps):.0f} ms)"
