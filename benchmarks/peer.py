"""Runs the engine beside llama.cpp, in bfloat16, with drafts off and in alternating rounds."""

import argparse
import statistics

from benchmarks import engine, metadata
from benchmarks.llama_cpp import LlamaCpp
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.settings import PodSettings
from pod_engine.loader import load_model

PROMPT, ANSWER = 2048, 128


def run(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    peer = LlamaCpp(args.llama_cpp, args.model, checkpoint.folder)
    model = load_model(checkpoint, PodSettings(dtype="bfloat16", threads=args.threads, draft_tokens=0))
    print(f"{args.model}: {model.description}; medians of {args.rounds} rounds")
    engine.seconds(model, prompt=PROMPT, answer=2)  # llama-bench warms up too

    decode, prefill = [], []
    for _ in range(args.rounds):
        ours = ANSWER / engine.seconds(model, prompt=1, answer=ANSWER)
        decode.append((ours, peer.tokens_per_second(args.threads, answer=ANSWER)))
        ours = PROMPT / engine.seconds(model, prompt=PROMPT, answer=1)
        prefill.append((ours, peer.tokens_per_second(args.threads, prompt=PROMPT)))
    _report(f"Decode, {ANSWER} tokens", decode, target=1)
    _report(f"Prefill, {PROMPT} tokens", prefill, target=2)
    weight_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
    bandwidth = statistics.median(ours for ours, _ in decode) * weight_bytes
    print(f"Decode reads {bandwidth / 1e9:.1f} GB/s of weights")

    timings = metadata.measure(model)
    print(
        f"Metadata, {metadata.ROWS} decode rows: {timings.ours * 1e6:.0f} us, "
        f"{timings.ours / timings.step:.2%} of a {timings.step * 1e3:.1f} ms step (target under 1%), "
        f"{timings.per_row / timings.ours:.1f}x as fast as a tensor per row (target 5x)"
    )


def _report(name: str, rounds: list[tuple[float, float]], target: float) -> None:
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = [a / b for a, b in rounds]
    print(
        f"{name}: kvrelay {ours:.1f} tokens/s, llama.cpp {theirs:.1f}, "
        f"{statistics.median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f}; target {target}x)"
    )
