"""Runs the GPU tests, times the kernels, serves two models, and prints a table."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch

from benchmarks.gpu.shapes import REAL, REHEARSAL, Sizes
from benchmarks.race import print_table
from kvrelay_kernels.packed import Packing

_TESTS = [
    "tests/kernels/triton",
    "tests/pod_engine/execution/test_device_forward.py",
    "tests/kvtransfer/test_on_device.py",
    "tests/kvrelay/process/test_ranks.py::test_triton_ranks_give_the_tokens_of_transformers_over_nixl",
    "tests/pod_engine/models/test_packed_weights.py::test_nvfp4_experts_beside_fp8_attention_and_an_fp8_table",
]
_MAX_LOGPROB_ERROR = 0.25  # unrelated numbers would be 1.1

Row = tuple[str, str, str, str]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the CPU, whose figures mean nothing"
    )
    parser.add_argument("--scratch", type=Path, default=Path("build"), help="on a disk with 17 GB to spare")
    parser.add_argument(
        "--sweep", action="store_true", help="only time attention with other tiles, for tuning"
    )
    args = parser.parse_args()
    sizes, started = REHEARSAL if args.rehearse else REAL, time.monotonic()
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("torch finds no GPU. ARGS=--rehearse runs the same steps at tiny sizes on the CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.sweep:
        _sweep(sizes)
        return
    args.scratch.mkdir(parents=True, exist_ok=True)

    # Most of their time goes to compiling, so they share the machine's cores.
    options = (
        ["--collect-only", "-qq"] if args.rehearse else ["-q", "--numprocesses=auto", "--maxprocesses=8"]
    )
    passed = subprocess.run([sys.executable, "-m", "pytest", *options, *_TESTS]).returncode == 0
    rows: list[Row] = [
        ("GPU tests", "found" if args.rehearse else "run", "pass", "met" if passed else "FAILED")
    ]
    try:
        for row in _measure(sizes, args.scratch):
            rows.append(row)  # one by one, so that a crash keeps the earlier ones
    finally:
        rows.append(("This check", f"{time.monotonic() - started:.0f} s", "480 s", ""))
        print_table(
            [
                "Rehearsal, with toy models" if args.rehearse else "Item",
                "Measured",
                "Target on an H100",
                "Verdict",
            ],
            rows,
        )
    sys.exit(any(verdict == "FAILED" for *_, verdict in rows))


def _measure(sizes: Sizes, scratch: Path) -> Iterator[Row]:
    from benchmarks.gpu.kernels import KernelTimer  # after TRITON_INTERPRET is set
    from benchmarks.gpu.models import make_model, serve_model

    timer = KernelTimer(sizes)
    bandwidth, decode = timer.copy_bandwidth(), timer.decode_bandwidth()
    ours, sdpa = timer.prefill_rate(), timer.sdpa_rate()
    yield f"Copy bandwidth of {timer.name}", f"{bandwidth / 1e9:.0f} GB/s", "", ""
    yield _ratio("Decode attention against a copy", f"{decode / 1e9:.0f} GB/s", decode / bandwidth, 0.8)
    yield _ratio("Prefill attention against SDPA", f"{ours / 1e12:.0f} TFLOP/s", ours / sdpa, 0.8)
    for packing in get_args(Packing):
        speed_ups = (f"{timer.packed_speed_up(packing, rows):.2f}x" for rows in (1, sizes.long_prompt))
        yield (
            f"{packing} weights against {sizes.dtype}: one row, and a prompt",
            " and ".join(speed_ups),
            "",
            "",
        )

    for name, settings in (("Llama-3.1-8B", sizes.dense), ("Qwen3.8-Flash-Next, 2 layers", sizes.hybrid)):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            baseline = make_model(settings, sizes, Path(folder), generates=settings is sizes.dense)
            served = serve_model(settings, sizes, Path(folder), baseline)
        error, step = served.logprob_error, f"{1000 * served.step_s:.2f} ms"
        verdict = "met" if error <= _MAX_LOGPROB_ERROR else "FAILED"
        yield f"{name}: ready", f"{served.ready_s:.0f} s", "", ""
        yield f"{name}: logprob error over spread", f"{error:.3f}", f"at most {_MAX_LOGPROB_ERROR}", verdict
        yield f"{name}: a prompt, with its transfer", f"{served.prompt_tokens_per_s:.0f} tokens/s", "", ""
        if settings is sizes.dense:
            share = baseline.step_bytes / bandwidth / served.step_s
            yield _ratio(f"{name}: one stream's step against the bandwidth limit", step, share, 0.75)
        else:
            yield f"{name}: one stream's step", step, "", ""
        for index, (how, rate) in enumerate(zip(("local", "transferred"), served.tokens_per_s, strict=True)):
            item, figure = f"{name}: {sizes.streams} streams, {how} prompts", f"{rate:.0f} tokens/s"
            if baseline.tokens_per_s:
                yield _ratio(f"{item}, against transformers", figure, rate / baseline.tokens_per_s[index], 3)
            else:
                yield item, figure, "", ""


def _sweep(sizes: Sizes) -> None:
    from benchmarks.gpu.kernels import KernelTimer
    from kvrelay_kernels.triton.attention import Tile

    timer, rows = KernelTimer(sizes), []
    for tile in itertools.starmap(Tile, itertools.product((64, 128), (32, 64, 128), (4, 8), (2, 3, 5))):
        rows.append([*tile, timer.decode_bandwidth(tile) / 1e9, timer.prefill_rate(tile) / 1e12])
    print_table(["Rows", "Keys", "Warps", "Stages", "Decode, GB/s", "Prefill, TFLOP/s"], rows)


def _ratio(item: str, figure: str, ratio: float, target: float) -> Row:
    return item, f"{figure}, {ratio:.2f}x", f"{target}x", "met" if ratio >= target else "missed"


if __name__ == "__main__":
    main()
