"""OpenVINO GenAI as a peer: in an environment of its own, with the int4 model that its exporter makes."""

import contextlib
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import servers
from kvrelay_core.checkpoint import Checkpoint

_PACKAGES = ["openvino-genai==2026.4.1.0", "optimum-intel[openvino]==2.4.0", "aiohttp"]


class OpenVino:
    """Makes in its folder whatever is asked for and not there yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def serve(
        self, checkpoint: Checkpoint, threads: int, precision: str
    ) -> contextlib.AbstractContextManager[servers.Server]:
        server = [self._program("python"), "-P", Path(__file__).with_name("openvino_server.py")]
        return servers.peer(*server, self._int4(checkpoint), "--threads", threads, "--precision", precision)

    def _int4(self, checkpoint: Checkpoint) -> Path:
        path = self._folder / f"{Path(checkpoint.name).name}-int4"
        if not (path / "openvino_tokenizer.xml").exists():
            options = [
                "--task=text-generation-with-past",
                "--weight-format=int4",
                f"--model={checkpoint.folder}",
            ]
            _run(self._program("optimum-cli"), "export", "openvino", *options, path)
        return path

    def _program(self, name: str) -> Path:
        if not (self._folder / "bin/optimum-cli").exists():
            _run(sys.executable, "-m", "venv", self._folder)
            pip = self._folder / "bin/pip"
            _run(pip, "install", f"torch=={metadata.version('torch').partition('+')[0]}", *_PACKAGES)
            _run(pip, "uninstall", "--yes", "torchvision")  # the exporter fails if it is for another torch
        return self._folder / "bin" / name


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
