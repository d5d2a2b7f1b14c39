"""Starts pods as child processes, makes the memory that they share, restarts them, and sees that they end."""

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kvrelay.process.followers import ending
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import LogSettings, PodSettings, Role
from kvrelay_core.tls import MutualTls

_STOP_GRACE_S = 3.0
_MAX_RESTART_DELAY_S = 30.0
_ROUTER_VARIABLES = ("KVRELAY_HTTP_PORT", "KVRELAY_REVISION")  # a pod gets the folder of that revision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    model: Path
    settings: PodSettings
    logs: LogSettings
    drain_seconds: float
    secret: str = field(repr=False)
    tls: MutualTls | None = None


class PodProcess:
    def __init__(self, role: Role, recipe: Recipe) -> None:
        self.role = role
        self._recipe = recipe
        self._delay_s = 0.0
        self._spawn()

    def _spawn(self) -> None:
        recipe, self._spawned_at = self._recipe, time.monotonic()
        values = asdict(recipe.settings) | asdict(recipe.logs)
        values |= {"host": "127.0.0.1", "port": 0, "drain_seconds": recipe.drain_seconds}
        options = [f"--shared-file={descriptor}" for descriptor in values.pop("shared_files")]
        options += [
            f"--{name.replace('_', '-')}" + f"={value}" * (value is not True)
            for name, value in values.items()
            if value is not None and value is not False
        ]
        if tls := recipe.tls:
            options += [
                f"{flag}={value}" for flag, value in (tls.files() | {"--pod-tls-name": tls.name}).items()
            ]
        # -P keeps the working directory off the child's import path.
        command = [
            sys.executable,
            "-P",
            "-m",
            "kvrelay",
            self.role,
            str(recipe.model.absolute()),
            *options,
            "--supervised",
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _ROUTER_VARIABLES}
        environment["KVRELAY_POD_SECRET"] = recipe.secret  # any user can read a command line
        # In a session of its own, a Ctrl-C reaches only the parent, which stops the pods in good order.
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=recipe.settings.shared_files,
            start_new_session=True,
            env=environment,
        )
        self._output = asyncio.StreamReader()

    async def started(self) -> str:
        """Wait until the pod serves, and return its address."""
        protocol = asyncio.StreamReaderProtocol(self._output)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, self.process.stdout)
        async for line in self._output:
            if line.startswith(b'{"'):
                outcome = json.loads(line)
                if "error" in outcome:
                    raise SetupError(outcome["error"])
                return str(outcome["address"])
        raise SetupError(f"a {self.role} pod ended while it was starting, {await self.ended()}")

    async def restart(self) -> str:
        """Start an ended pod again, until that works. The delay doubles, and resets once a pod has lasted."""
        if time.monotonic() - self._spawned_at > 2 * _MAX_RESTART_DELAY_S:
            self._delay_s = 0.0
        while True:
            await asyncio.sleep(self._delay_s)
            self._delay_s = min(max(1, 2 * self._delay_s), _MAX_RESTART_DELAY_S)
            try:
                self._spawn()
                return await self.started()
            except (SetupError, OSError) as error:
                log.error("Starting the %s pod again in %g s: %s", self.role, self._delay_s, error)
            await self.ended()

    async def ended(self) -> str:
        await self._output.read()
        code = await asyncio.to_thread(self.process.wait)
        if self.process.stdin:
            self.process.stdin.close()
        return ending(code)


@contextlib.contextmanager
def shared_files(num_ranks: int) -> Iterator[list[int]]:
    """For `PodSettings.shared_files`.

    They have no path, so they need no room in /dev/shm, and go with the last process that has them open.
    """
    descriptors = [os.memfd_create(f"kvrelay-{label}") for label in ["cores", *["weights"] * num_ranks]]
    try:
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@contextlib.contextmanager
def launch(recipe: Recipe, counts: Mapping[Role, int]) -> Iterator[list[PodProcess]]:
    """The ledger's spare cores go to the later pods, so decode pods come last in `counts`."""
    roles, settings = [role for role, count in counts.items() for _ in range(count)], recipe.settings
    with contextlib.ExitStack() as stack:
        if len(roles) > 1:
            files = stack.enter_context(shared_files(settings.tensor_parallel))
            settings = replace(settings, pod_count=len(roles), shared_files=files)
        pods: list[PodProcess] = []
        stack.callback(_stop, pods)
        for index, role in enumerate(roles):
            pods.append(PodProcess(role, replace(recipe, settings=replace(settings, pod_index=index))))
        yield pods


def _stop(pods: list[PodProcess]) -> None:
    for pod in pods:
        pod.process.terminate()
    deadline = time.monotonic() + _STOP_GRACE_S
    for pod in pods:
        with contextlib.suppress(subprocess.TimeoutExpired):
            pod.process.wait(max(0, deadline - time.monotonic()))
        pod.process.kill()
        pod.process.wait()
