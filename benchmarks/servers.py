"""Servers as child processes on loopback. They inherit the benchmark's cores."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    address: str  # of its gRPC port
    process: psutil.Process
    start_seconds: float

    def metric(self, name: str, **labels: str) -> float:
        with _DIRECT.open(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def post(self, path: str, body: object) -> Iterator[bytes]:
        """The reply's lines, as they come."""
        headers = {"Content-Type": "application/json"}
        with _DIRECT.open(
            urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        ) as reply:
            yield from reply

    def memory_bytes(self) -> int:
        """Of all its processes. It is their PSS, so a page that several map counts once."""
        return sum(each.memory_full_info().pss for each in self.processes())

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def num_ready_pods(self) -> int:
        """Of a router."""
        with _DIRECT.open(f"{self.url}/status") as reply:
            return sum(pod["ready"] for pod in json.load(reply)["pods"])


def kvrelay(
    command: str, model: str, *flags: object, log_path: Path | None = None, shared_files: Sequence[int] = ()
) -> contextlib.AbstractContextManager[Server]:
    """Drafts are off. What it prints is added to `log_path`, if there is one."""
    port, http_port = _free_ports(2)
    words = [sys.executable, "-m", "kvrelay", command, model, f"--port={port}", f"--http-port={http_port}"]
    words += ["--draft-tokens=0"] * (command != "router")
    words += [f"--shared-file={descriptor}" for descriptor in shared_files]
    probe = "/ready" if command in ("prefill", "decode") else "/readyz"
    return _serve([*words, *flags], port, http_port, probe, log_path, shared_files)


def peer(*command: object) -> contextlib.AbstractContextManager[Server]:
    (port,) = _free_ports(1)
    return _serve([*command, "--host", "127.0.0.1", "--port", port], port, port, "/health")


@contextlib.contextmanager
def _serve(
    command: list[object],
    port: int,
    http_port: int,
    probe: str,
    log_path: Path | None = None,
    descriptors: Sequence[int] = (),
) -> Iterator[Server]:
    url, started = f"http://127.0.0.1:{http_port}", time.perf_counter()
    with (
        log_path.open("a+") if log_path else tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, pass_fds=descriptors) as process,
    ):
        try:
            while not _answers(url + probe):
                if process.poll() is not None:
                    log.seek(0)
                    lines = log.read().splitlines() or ["it printed nothing"]
                    raise RuntimeError(
                        "\n".join([f"a server ended: {lines[-1]}", str(command), *lines[-50:]])
                    )
                time.sleep(0.05)
            yield Server(url, f"127.0.0.1:{port}", psutil.Process(process.pid), time.perf_counter() - started)
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    try:
        with _DIRECT.open(url):
            return True
    except OSError:
        return False


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]
