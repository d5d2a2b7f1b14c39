"""kvrelay against llama.cpp's server: the same weights, cores and prompts, over HTTP, with no drafts."""

import argparse
import contextlib
from dataclasses import replace

from benchmarks import limits, servers
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.race import print_table, race
from kvrelay.bench import report
from kvrelay.bench.workloads import WORKLOADS, Workload
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint

PEER, SMOOTH_PEER, COLOCATED, SPLIT = "llama.cpp", "llama.cpp -ub 32", "kvrelay colocated", "kvrelay split"
FIGURES = {
    "single": "stream_tokens_per_s",
    "batch": "output_tokens_per_s",
    "prompt": "prompt_tokens_per_s",
    "shared": "first_token_ms.mean",
}
SINGLE, BATCH, PROMPT, SHARED, STALL = (WORKLOADS[name] for name in (*FIGURES, "stall"))

Start = contextlib.AbstractContextManager[servers.Server]


def run(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    starts = {
        PEER: llama_server(args, checkpoint),
        SMOOTH_PEER: llama_server(args, checkpoint, "-b", 32, "-ub", 32),
        COLOCATED: servers.kvrelay("serve", args.model, "--prefill-pods=0"),
        SPLIT: servers.kvrelay("serve", args.model),
    }
    machine, workloads = limits.measure(args.threads), (SINGLE, BATCH, PROMPT, SHARED)
    heats = [(workload, [PEER, COLOCATED, SPLIT]) for workload in workloads]
    outcome = race(args, args.model, starts, [*heats, (STALL, [PEER, SMOOTH_PEER, SPLIT])])

    print(f"{args.model}, medians of {args.rounds} rounds; {machine}")
    rows, roofline = [], limits.Roofline(checkpoint, machine)
    for workload in workloads:
        figure = FIGURES[workload.name]
        row: list[object] = [title(workload), outcome.median(workload, PEER, figure)]
        for ours in (COLOCATED, SPLIT):
            value = outcome.median(workload, ours, figure)
            row += [
                value,
                outcome.advantage(workload, figure, ours, [PEER]),
                _share(value, roofline, workload),
            ]
        rows.append(row)
    print_table(
        ["Workload", PEER, "Colocated", "Ratio", "Of the limit", "Split", "Ratio", "Of the limit"], rows
    )
    print_table(
        ["stall", PEER, SMOOTH_PEER, SPLIT, "Against the better"],
        [
            [
                figure,
                *(outcome.median(STALL, name, figure) for name in (PEER, SMOOTH_PEER, SPLIT)),
                outcome.advantage(STALL, figure, SPLIT, [PEER, SMOOTH_PEER]),
            ]
            for figure in ("gap_ms.p99", "first_token_ms.mean")
        ],
    )
    least_ms = 1000 * roofline.prefill_seconds(0, STALL.prompt_tokens)
    share = least_ms / outcome.median(STALL, SPLIT, "first_token_ms.mean")
    print(f"Its first token is at {share:.0%} of the limit")
    report.plotter(args.scratch / "serving.svg")(outcome.runs(args.model))


def run_int8(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    _duel(
        args,
        checkpoint,
        llama_server(args, checkpoint, kind="q8_0"),
        ["--quantize=int8"],
        [SINGLE, BATCH, PROMPT],
    )


def run_larger(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.larger_model, weights=True)
    _duel(args, checkpoint, llama_server(args, checkpoint), [], [SINGLE, BATCH, PROMPT])


def run_experts(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.experts_model, weights=True)
    _duel(args, checkpoint, llama_server(args, checkpoint), [], [SINGLE, BATCH, PROMPT])


def run_long(args: argparse.Namespace) -> None:
    """The peer's context is shared out among its slots."""
    checkpoint = open_checkpoint(args.model, weights=True)
    _duel(
        args, checkpoint, llama_server(args, checkpoint, slots=8), [], [replace(PROMPT, prompt_tokens=8000)]
    )


def run_many(args: argparse.Namespace) -> None:
    checkpoint, workload = open_checkpoint(args.model, weights=True), Workload("batch", 160, 64, 32)
    _duel(args, checkpoint, llama_server(args, checkpoint, slots=160), [], [workload])


def run_avx2(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    _duel(
        args,
        checkpoint,
        llama_server(args, checkpoint, avx2_only=True),
        ["--isa=avx2"],
        [SINGLE, BATCH, PROMPT],
    )


def _duel(
    args: argparse.Namespace, checkpoint: Checkpoint, peer: Start, flags: list[str], workloads: list[Workload]
) -> None:
    starts = {PEER: peer, COLOCATED: servers.kvrelay("serve", checkpoint.name, "--prefill-pods=0", *flags)}
    weight_bytes = 68 / 64 if "--quantize=int8" in flags else 2
    roofline = limits.Roofline(checkpoint, limits.measure(args.threads), weight_bytes)
    outcome = race(args, checkpoint.name, starts, [(workload, list(starts)) for workload in workloads])
    print(checkpoint.name, *flags)
    rows = []
    for workload in workloads:
        figure = FIGURES[workload.name]
        theirs, ours = (outcome.median(workload, name, figure) for name in starts)
        share = _share(ours, roofline, workload)
        rows.append(
            [title(workload), theirs, ours, outcome.advantage(workload, figure, COLOCATED, [PEER]), share]
        )
    print_table(["Workload", PEER, "Colocated", "Ratio", "Of the limit"], rows)


def llama_server(
    args: argparse.Namespace,
    checkpoint: Checkpoint,
    *flags: object,
    kind: str = "bf16",
    slots: int = 16,
    context: int = 65536,
    avx2_only: bool = False,
) -> Start:
    """Its host cache is off: these prompts never hit it, and it would copy slots while it is being timed."""
    peer = LlamaCpp(args.llama_cpp)
    program, weights = peer.program("llama-server", avx2_only=avx2_only), peer.weights(checkpoint, kind)
    return servers.peer(
        program, "-m", weights, "-t", args.threads, "-np", slots, "-c", context, "--cache-ram", 0, *flags
    )


def title(workload: Workload) -> str:
    sizes = f"{workload.requests} x {workload.prompt_tokens} in, {workload.output_tokens} out"
    return f"{workload.name}, {sizes}: {FIGURES[workload.name]}"


def _share(value: float, roofline: limits.Roofline, workload: Workload) -> str:
    best = roofline.best(workload)
    return f"{best / value if '_ms' in FIGURES[workload.name] else value / best:.0%}"
