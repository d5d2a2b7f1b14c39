"""The `kvrelay` command as real processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch

KVRELAY = Path(sys.executable).with_name("kvrelay")
DEADLINE_S = 120
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    return shutil.which(name, path=f"{KVRELAY.parent}:{os.environ['PATH']}") or missing(name)


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process(psutil.Popen):
    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        with log_path.open("w") as log:
            super().__init__(command, start_new_session=True, **{"stdout": log, "stderr": log} | options)

    def log(self):
        return self._log_path.read_text()

    def logged(self, pattern):
        def search():
            ended = has_ended(self)
            match = re.search(pattern, self.log())
            assert match or not ended, self.log()
            return match

        return wait_until(search)

    def address(self):
        words = "Listening on" if self.args[1] in ("prefill", "decode") else "gRPC on"
        return self.logged(rf"{words} ([\d.]+:\d+)[,:]")[1]

    def url(self):
        return self.logged(r'HTTP on ([^\s"]+)["\n]')[1]

    def pods(self):
        with DIRECT.open(self.url() + "/status") as reply:
            return json.load(reply)["pods"]


class Processes(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.program = KVRELAY
        self._folder = folder
        self._count = 0

    def start(self, command, *arguments, env=None, **options):
        """Servers take free ports, unless the arguments say otherwise."""
        ports = ["--port=0"] + ["--http-port=0"] * (command in ("serve", "router"))
        return self.start_other(self.program, command, *ports, *arguments, env=env, **options)

    def start_other(self, *command, env=None, **options):
        self._count += 1
        words, log = list(map(str, command)), self._folder / f"process-{self._count}.log"
        process = Process(words, log, cwd=self._folder, env=self._environment(env), **options)
        self.callback(self._kill, process)
        return process

    def run(self, *arguments, env=None, input=None):
        words, environment = [self.program, *map(str, arguments)], self._environment(env)
        return subprocess.run(
            words,
            input=input,
            capture_output=True,
            text=True,
            cwd=self._folder,
            env=environment,
            timeout=DEADLINE_S,
        )

    @staticmethod
    def _environment(extra):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("KVRELAY", "LLAMA"))}
        no_gpu = {"KVRELAY_DEVICE": "cpu"} if torch.cuda.is_available() else {}  # unless a flag asks for it
        pinned = {"KVRELAY_LOCAL_PREFILL_TOKENS": "64"}  # placement by cost would depend on measured times
        return own | no_gpu | pinned | (extra or {})

    @staticmethod
    def _kill(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(), process]:
                member.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # what a shell left in the background
        process.wait()
