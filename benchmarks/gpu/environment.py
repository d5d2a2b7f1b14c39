"""Says what the check runs on, and whether that is what kvrelay needs."""

import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import Sizes

_NAMED = ("torch", "triton", "numpy", "transformers")


def check_environment(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = ", ".join(f"{card.name} with {card.total_memory / 2**30:.0f} GiB" for card in cards)
    record.add("GPUs", names or "none: this is a rehearsal with toy models")
    with record.attempt("Versions"):
        versions = (f"{name} {metadata.version(name)}" for name in _NAMED)
        record.add("Versions", ", ".join([f"Python {platform.python_version()}", *versions]))
    with record.attempt(item := "Packages that kvrelay needs"):
        unmet = list(filter(None, map(_problem, map(Requirement, metadata.requires("kvrelay") or ()))))
        record.add(item, "; ".join(unmet) or "all there", "all there", "FAILED" if unmet else "met")
    with record.attempt(item := "The kvrelay command, which the tests look for beside Python"):
        subprocess.run([Path(sys.executable).with_name("kvrelay"), "--help"], check=True)
        record.add(item, "it runs", "it runs", "met")


def _problem(needed: Requirement) -> str | None:
    if needed.marker and not needed.marker.evaluate({"extra": ""}):
        return None
    try:
        version = metadata.version(needed.name)
    except metadata.PackageNotFoundError:
        return f"{needed.name} is missing"
    fits = needed.specifier.contains(version, prereleases=True)
    return None if fits else f"{needed.name} is {version}, not {needed.specifier}"
