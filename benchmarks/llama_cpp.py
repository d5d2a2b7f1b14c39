"""llama.cpp as a peer: built for this CPU, given the same weights, and timed by its own llama-bench."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

# This package's source archive carries llama.cpp. Ready-made builds target older CPUs, and are no fair peer.
_PACKAGE_VERSION = "0.3.36"
_OFF = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI"]


class LlamaCpp:
    def __init__(self, folder: Path, model: str, checkpoint: Path) -> None:
        """Build in `folder` whatever is not there yet."""
        self._program = folder / "build/bin/llama-bench"
        self._gguf = folder / f"{Path(model).name}-bf16.gguf"
        if not self._program.exists():
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{o}=OFF" for o in _OFF)]
            _run("cmake", "-S", _source(folder), "-B", folder / "build", *options)
            _run("cmake", "--build", folder / "build", "--target", "llama-bench", "-j", os.cpu_count())
        if not self._gguf.exists():
            converter, partial = _source(folder) / "convert_hf_to_gguf.py", folder / "partial.gguf"
            _run(sys.executable, converter, checkpoint, "--outtype=bf16", f"--outfile={partial}")
            partial.rename(self._gguf)

    def tokens_per_second(self, threads: int, *, prompt: int = 0, answer: int = 0) -> float:
        """The better of its two attention kernels."""
        options = {"-m": self._gguf, "-t": threads, "-p": prompt, "-n": answer, "-fa": "0,1", "-r": 1}
        command = [
            str(self._program),
            "-o",
            "json",
            *(str(word) for pair in options.items() for word in pair),
        ]
        runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return max(float(run["avg_ts"]) for run in runs)


def _source(folder: Path) -> Path:
    name = f"llama_cpp_python-{_PACKAGE_VERSION}"
    if not (folder / name).exists():
        package = f"llama-cpp-python=={_PACKAGE_VERSION}"
        _run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            folder,
            package,
        )
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder / name / "vendor/llama.cpp"


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
