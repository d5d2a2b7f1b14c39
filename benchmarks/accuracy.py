"""How far int8 moves the model's predictions from float32, beside llama.cpp's Q8_0 on the same tokens."""

import argparse
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from benchmarks.llama_cpp import LlamaCpp
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.request import ChunkPolicy, SamplingParams
from kvrelay_core.settings import PodSettings
from pod_engine.loading.loader import LoadedModel, load_model
from pod_engine.scheduler.sequence import Job, SharedPolicy

_WINDOW, _NUM_WINDOWS = 512, 4  # llama-perplexity scores the second half of each


def int8_and_q8_0(peer: LlamaCpp, checkpoint: Checkpoint, args: argparse.Namespace) -> tuple[float, float]:
    """Each side's mean KL divergence from its own float32, on a chapter of Python's reference manual."""
    base, text = args.scratch / "float32.logits", args.scratch / "text.txt"
    text.write_text(topics["types"])
    command = [peer.program("llama-perplexity"), "-t", args.threads, "-c", _WINDOW, "--chunks", _NUM_WINDOWS]
    command += ["-f", text, "--kl-divergence-base", base]

    def perplexity(kind: str, *flags: str) -> str:
        words = [*command, "-m", peer.weights(checkpoint, kind), *flags]
        return subprocess.check_output(list(map(str, words)), stderr=subprocess.STDOUT, text=True)

    try:
        perplexity("f32")
        (theirs,) = re.findall(r"Mean +KLD: +([\d.]+)", perplexity("q8_0", "--kl-divergence"))
        # The file starts with a tag of 8 bytes and three sizes, and then has the tokens.
        windows = np.fromfile(base, np.int32, _WINDOW * _NUM_WINDOWS, offset=20).reshape(-1, _WINDOW).tolist()
    finally:
        base.unlink(missing_ok=True)
    exact, rounded = (
        load_model(checkpoint, settings)
        for settings in (PodSettings(dtype="float32"), PodSettings(quantize="int8"))
    )
    pairs = ((_logprobs(exact, window), _logprobs(rounded, window)) for window in windows)
    return float(torch.cat([(p.exp() * (p - q)).sum(1) for p, q in pairs]).mean()), float(theirs)


def _logprobs(model: LoadedModel, window: list[int]) -> Tensor:
    model.scheduler.submit(
        Job("window", tuple(window), SamplingParams(max_tokens=1), "export"), SharedPolicy(ChunkPolicy(0, 0))
    )
    forward = model.runner.forward
    forward.prepare(model.scheduler.plan().spans)
    hidden = forward.launch()[_WINDOW // 2 :]
    model.scheduler.cancel("window")
    return forward.logits(hidden).double().log_softmax(1)
