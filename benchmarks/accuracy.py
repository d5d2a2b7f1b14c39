"""How far rounding moves a model's predictions from float32, beside llama.cpp on the same files."""

import argparse
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.race import print_table
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.request import ChunkPolicy, SamplingParams
from kvrelay_core.settings import PodSettings
from pod_engine.loading.loader import LoadedModel, load_model
from pod_engine.scheduler.sequence import Destination, Job, SharedPolicy

_WINDOW, _NUM_WINDOWS = 512, 4  # llama-perplexity scores the second half of each
_KINDS = ("q8_0", "q4_0", "q4_k_m")


def run(args: argparse.Namespace) -> None:
    """Each side's mean KL divergence from its own float32, on a chapter of Python's reference manual."""
    checkpoint, peer = open_checkpoint(args.model, weights=True), LlamaCpp(args.llama_cpp)
    theirs, windows = _ask_llama_cpp(peer, checkpoint, args)

    def logprobs(model: Checkpoint, settings: PodSettings) -> Tensor:
        loaded = load_model(model, settings)
        return torch.cat([_logprobs(loaded, window) for window in windows])

    exact = logprobs(checkpoint, PodSettings(dtype="float32"))

    def divergence(model: Checkpoint, settings: PodSettings) -> float:
        return float((exact.exp() * (exact - logprobs(model, settings))).sum(1).mean())

    rows: list[list[object]] = []
    for kind, their in theirs.items():
        own = divergence(open_checkpoint(str(peer.weights(checkpoint, kind)), weights=True), PodSettings())
        rows.append([kind, f"{own:.5f}", f"{their:.5f}", f"{own / their:.2f}x"])
    for title, settings in {
        "bfloat16": PodSettings(),
        "--quantize int8": PodSettings(quantize="int8"),
        "--quantize int4": PodSettings(quantize="int4"),
        "--kv-cache-dtype int8": PodSettings(kv_cache_dtype="int8"),
    }.items():
        rows.append([title, f"{divergence(checkpoint, settings):.5f}", "", ""])
    print_table([f"{args.model}, mean KL from float32", "kvrelay", "llama.cpp", "Ratio"], rows)


def _ask_llama_cpp(
    peer: LlamaCpp, checkpoint: Checkpoint, args: argparse.Namespace
) -> tuple[dict[str, float], list[list[int]]]:
    """Its divergence for each kind of file, and the tokens that it used."""
    base, text = args.scratch / "float32.logits", args.scratch / "text.txt"
    text.write_text(topics["types"])
    command = [peer.program("llama-perplexity"), "-t", args.threads, "-c", _WINDOW, "--chunks", _NUM_WINDOWS]
    command += ["-f", text, "--kl-divergence-base", base]

    def perplexity(kind: str, *flags: str) -> str:
        words = [*command, "-m", peer.weights(checkpoint, kind), *flags]
        return subprocess.check_output(list(map(str, words)), stderr=subprocess.STDOUT, text=True)

    try:
        perplexity("f32")
        reports = {kind: perplexity(kind, "--kl-divergence") for kind in _KINDS}
        # The file starts with a tag of 8 bytes and three sizes, and then has the tokens.
        windows = np.fromfile(base, np.int32, _WINDOW * _NUM_WINDOWS, offset=20).reshape(-1, _WINDOW).tolist()
    finally:
        base.unlink(missing_ok=True)
    return {
        kind: float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0]) for kind, report in reports.items()
    }, windows


def _logprobs(model: LoadedModel, window: list[int]) -> Tensor:
    model.scheduler.submit(
        Job("window", tuple(window), SamplingParams(max_tokens=1), "export", Destination((0,))),
        SharedPolicy(ChunkPolicy(0, 0)),
    )
    forward = model.runner.forward
    forward.prepare(model.scheduler.plan().spans)
    hidden = forward.launch()[_WINDOW // 2 :]
    model.scheduler.cancel("window")
    return forward.logits(hidden).double().log_softmax(1)
