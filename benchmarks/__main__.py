"""Runs the benchmarks that are named, or all of them."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    accuracy,
    bursts,
    chaos,
    chunks,
    draft_model,
    drafts,
    footprint,
    four_bits,
    grammars,
    lane,
    limits,
    metadata,
    overhead,
    oversized,
    placement,
    predictions,
    routed_experts,
    router,
    serving,
    split,
    tiers,
    tls,
    transfer,
)
from kvrelay_core import machine

BENCHMARKS = {
    "limits": limits.run,
    "serving": serving.run,
    "split": split.run,
    "int8": serving.run_int8,
    "gguf": four_bits.run_gguf,
    "gguf-experts": four_bits.run_experts,
    "gguf-loading": four_bits.run_loading,
    "int4": four_bits.run_int4,
    "accuracy": accuracy.run,
    "larger": serving.run_larger,
    "experts": serving.run_experts,
    "routed-experts": routed_experts.run,
    "long": serving.run_long,
    "many": serving.run_many,
    "avx2": serving.run_avx2,
    "chunks": chunks.run,
    "overhead": overhead.run,
    "v4-metadata": metadata.run_v4,
    "footprint": footprint.run,
    "oversized": oversized.run,
    "transfer": transfer.run,
    "tls": tls.run,
    "tiers-restart": tiers.run_restart,
    "tiers-chats": tiers.run_chats,
    "tiers-cost": tiers.run_cost,
    "tiers-entries": tiers.run_entries,
    "drafts": drafts.run,
    "draft-model": draft_model.run,
    "draft-model-q4": draft_model.run_q4,
    "draft-model-load": draft_model.run_load,
    "grammars": grammars.run,
    "slow-grammars": grammars.run_slow,
    "grammar-bursts": grammars.run_bursts,
    "lane": lane.run,
    "router": router.run,
    "bursts": bursts.run,
    "placement": placement.run,
    "predictions": predictions.run,
    "chaos": chaos.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--larger-model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for larger")
    parser.add_argument(
        "--experts-model",
        default="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="for experts and routed-experts",
    )
    parser.add_argument(
        "--four-bit-model",
        default="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        help="for gguf, int4 and draft-model",
    )
    parser.add_argument("--threads", type=int, default=2, help="everything runs on this many cores")
    parser.add_argument("--seed", type=int, default=0, help="for chaos and placement")
    parser.add_argument("--faults", type=int, default=50, help="for chaos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--llama-cpp", type=Path, default=Path("build/llama.cpp"), help="built here if absent"
    )
    parser.add_argument(
        "--openvino", type=Path, default=Path("build/openvino"), help="installed here if absent"
    )
    parser.add_argument("--scratch", type=Path, default=Path("build"), help="on a disk with 4 GiB to spare")
    args = parser.parse_args()
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}")
    if not 1 <= args.threads <= machine.num_usable_cores():
        parser.error(f"--threads must be from 1 to {machine.num_usable_cores()}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these time the CPU; benchmarks/gpu is for a GPU
    os.sched_setaffinity(0, machine.allowed_cores()[: args.threads])
    args.scratch.mkdir(parents=True, exist_ok=True)
    for name in args.names or BENCHMARKS:
        BENCHMARKS[name](args)


if __name__ == "__main__":
    main()
