"""The check's stages. As a program, this runs one of them."""

import faulthandler
import os
import pkgutil
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import REAL, REHEARSAL


class Stage(NamedTuple):
    function: str  # imported only in the stage's own process, where it can fail no other stage
    deadline_s: float


# Cheapest first.
STAGES = {
    "setup": Stage("environment:check_environment", 60),
    "kernels": Stage("kernels:time_kernels", 240),
    "nixl": Stage("transfers:check_nixl", 180),
    "tests": Stage("gpu_tests:run_tests", 300),
    "hybrid": Stage("serving:check_hybrid", 300),
    "dense": Stage("serving:check_dense", 360),
    "sweep": Stage("kernels:sweep_tiles", 540),
}
USUAL_STAGES = [name for name in STAGES if name != "sweep"]


def main(name: str, results: str, scratch: str, mode: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent at the deadline, so that the log shows where it was stuck
    record = Recorder(Path(results), name, is_rehearsal=mode == "rehearsal")
    with record.attempt("The stage"):
        import torch

        if not record.is_rehearsal and not torch.cuda.is_available():
            raise RuntimeError("torch finds no GPU. --rehearse runs the same steps at tiny sizes on the CPU")
        run = pkgutil.resolve_name(f"benchmarks.gpu.{STAGES[name].function}")
        run(record, REHEARSAL if record.is_rehearsal else REAL, Path(scratch))


def _end_with_parent() -> None:
    """Or its servers would keep the card. The parent holds the other end of stdin, and writes nothing."""
    os.read(os.dup(0), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
