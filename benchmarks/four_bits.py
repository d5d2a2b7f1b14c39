"""kvrelay's default split at 4 bits, against llama.cpp on its own files and against OpenVINO's int4."""

import argparse
import statistics
from collections.abc import Mapping
from pathlib import Path

from benchmarks import limits, servers
from benchmarks.footprint import peak_bytes
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.openvino import OpenVino
from benchmarks.race import print_table, race
from benchmarks.serving import Start, llama_server
from kvrelay.bench.workloads import Workload
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint

_KINDS = ("q4_0", "q4_k_m")
_OURS = "kvrelay"
# Each with its figure. Streams are judged by their rate after the first token, times their number.
_HEATS = {
    "A 1024-token prompt": (Workload("prompt", 1, 1024, 1), "prompt_tokens_per_s"),
    "One stream": (Workload("single", 1, 32, 64), "stream_tokens_per_s"),
    "16 streams": (Workload("batch", 16, 8, 48), "stream_tokens_per_s"),
}


def run_gguf(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.four_bit_model, weights=True)
    for kind in _KINDS:
        weights = _against_llama_cpp(args, checkpoint, kind)
        machine = limits.measure(args.threads)
        print(
            f"One stream can't pass {machine.bytes_per_s / weights.stat().st_size:.1f} tokens/s: {machine}\n"
        )


def run_experts(args: argparse.Namespace) -> None:
    _against_llama_cpp(args, open_checkpoint(args.experts_model, weights=True), "q4_k_m")


def run_int4(args: argparse.Namespace) -> None:
    """OpenVINO's default precision is the CPU's best for floats. With f32 it multiplies in int8 instead."""
    checkpoint, peer = open_checkpoint(args.four_bit_model, weights=True), OpenVino(args.openvino)
    peers = {f"OpenVINO {each}": peer.serve(checkpoint, args.threads, each) for each in ("auto", "f32")}
    _compare(args, checkpoint, "int4", servers.kvrelay("serve", checkpoint.name, "--quantize=int4"), peers)


def run_loading(args: argparse.Namespace) -> None:
    checkpoint, rows = open_checkpoint(args.four_bit_model, weights=True), []
    for kind in _KINDS:
        weights, figures = LlamaCpp(args.llama_cpp).weights(checkpoint, kind), []
        for _ in range(args.rounds):
            with servers.kvrelay("serve", str(weights)) as server:
                peak = max(peak_bytes(process.pid) for process in server.processes())
                figures.append((server.start_seconds, peak / 1e6, server.memory_bytes() / 1e6))
        rows.append([kind, weights.stat().st_size / 1e6, *map(statistics.median, zip(*figures, strict=True))])
    print_table(
        ["Type", "File, MB", "Ready in, s", "Largest process's peak, MB", "All processes once ready, MB"],
        rows,
    )


def _against_llama_cpp(args: argparse.Namespace, checkpoint: Checkpoint, kind: str) -> Path:
    """Which of its two kinds of attention is quicker depends on the CPU and on the workload."""
    weights = LlamaCpp(args.llama_cpp).weights(checkpoint, kind)
    peers = {
        f"llama.cpp -fa {switch}": llama_server(args, checkpoint, "-fa", switch, kind=kind, context=16 * 1280)
        for switch in ("on", "off")
    }
    _compare(args, checkpoint, kind, servers.kvrelay("serve", str(weights)), peers)
    return weights


def _compare(
    args: argparse.Namespace, checkpoint: Checkpoint, kind: str, ours: Start, peers: Mapping[str, Start]
) -> None:
    starts = {**peers, _OURS: ours}
    outcome = race(
        args, checkpoint.name, starts, [(workload, list(starts)) for workload, _ in _HEATS.values()]
    )
    print(f"{checkpoint.name}, {kind}, tokens/s, medians of {args.rounds} rounds")
    rows = [
        [
            title,
            *(workload.requests * outcome.median(workload, name, figure) for name in starts),
            outcome.advantage(workload, figure, _OURS, list(peers)),
        ]
        for title, (workload, figure) in _HEATS.items()
    ]
    print_table(["Workload", *starts, "Against the better"], rows)
