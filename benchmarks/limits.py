"""Measures the machine's limits, and works out the least time that they allow a workload."""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kvrelay.bench.workloads import Workload
from kvrelay_core.checkpoint import Checkpoint
from pod_engine.models.families import llama

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flop_per_s: float

    def __str__(self) -> str:
        reads, products = self.bytes_per_s / 1e9, self.flop_per_s / 1e9
        return f"the machine reads {reads:.1f} GB/s and peaks at {products:.0f} bf16 GFLOP/s"


def measure(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, options = Path(folder) / "limits", ["-std=c++20", "-O2", "-march=native", "-pthread"]
        subprocess.run(
            ["c++", *options, f"-I{_FOLDER.parent / 'csrc'}", _FOLDER / "limits.cpp", "-o", program],
            check=True,
        )
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def run(args: argparse.Namespace) -> None:
    print(f"On {args.threads} threads, {measure(args.threads)}")


class Roofline:
    """For Llama's shape, with or without experts. A step takes as long as its reads or its products.

    Products count at the bfloat16 peak, which integer ones can pass.
    """

    def __init__(self, checkpoint: Checkpoint, limits: Limits, weight_bytes: float = 2) -> None:
        config = checkpoint.parse(llama.Config)
        layers, hidden, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
        queries, keys = heads * config.head_width, (config.num_key_value_heads or heads) * config.head_width
        self._limits = limits
        self._weight_bytes = weight_bytes
        self._attention_weights: int = layers * hidden * (2 * queries + 2 * keys)
        self._mlp_weights: int = layers * hidden * 3 * config.intermediate_size  # or one expert's
        self._num_experts: int = checkpoint.config.get("num_local_experts", 1)
        self._top_k: int = checkpoint.config.get("num_experts_per_tok", 1)
        self._layer_weights: int = self._attention_weights + self._top_k * self._mlp_weights  # per row
        self._head_weights = hidden * checkpoint.vocab_size
        self._flop_per_key = 4 * layers * queries
        self._bytes_per_key = 4 * layers * keys

    def prefill_seconds(self, start: int, end: int) -> float:
        flop = 2 * self._layer_weights * (end - start) + self._flop_per_key * (end**2 - start**2) / 2
        return flop / self._limits.flop_per_s

    def step_seconds(self, rows: int, context: float) -> float:
        weights = self._layer_weights + self._head_weights
        flop = rows * (2 * weights + self._flop_per_key * context)
        num_chosen = self._num_experts * (1 - (1 - self._top_k / self._num_experts) ** rows)  # if at random
        weights_read = weights + (num_chosen - self._top_k) * self._mlp_weights
        num_bytes = self._weight_bytes * weights_read + rows * self._bytes_per_key * context
        return max(flop / self._limits.flop_per_s, num_bytes / self._limits.bytes_per_s)

    def best(self, workload: Workload) -> float:
        """The limit of the figure that the workload is judged by."""
        rows, prompt, output = workload.requests, workload.prompt_tokens, workload.output_tokens
        step, prefill = self.step_seconds(rows, prompt + output / 2), self.prefill_seconds(0, prompt)
        return {
            "single": 1 / step,
            "batch": rows * output / (rows * prefill + output * step),
            "prompt": prompt / prefill,
            "shared": 1000
            * (prefill + (rows - 1) / 2 * self.prefill_seconds(workload.shared_tokens, prompt)),
        }[workload.name]
