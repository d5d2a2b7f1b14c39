"""Runs the benchmarks that are named, or all of them."""

import argparse
from pathlib import Path

from benchmarks import drafts, lane, peer

BENCHMARKS = {"peer": peer.run, "drafts": drafts.run, "lane": lane.run}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--llama-cpp", type=Path, default=Path("build/llama.cpp"), help="built here if absent"
    )
    parser.add_argument("--scratch", type=Path, default=Path("build"), help="on a disk with 4 GiB to spare")
    args = parser.parse_args()
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}")
    for name in args.names or BENCHMARKS:
        BENCHMARKS[name](args)


if __name__ == "__main__":
    main()
