"""Starts pods as child processes, shares the cores out among them, restarts them, and sees that they end."""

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
from kvrelay_core import machine
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import LogSettings, PodSettings, Role

_STOP_GRACE_S = 3.0
_MAX_RESTART_DELAY_S = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Share:
    threads: int
    cores: list[int] | None  # None if the pod is not pinned to cores


def share_cores(num_pods: int, cores: list[int], num_usable: int, threads: int | None) -> list[Share]:
    """Spare cores go to the first pods. `num_usable` is below len(cores) under a container's CPU quota."""
    each, spare = divmod(num_usable, num_pods)
    counts = [threads or max(1, each + (index < spare)) for index in range(num_pods)]
    # With cores left over, the system places threads better than we can: it sees the other programs.
    if sum(counts) != len(cores):
        return [Share(count, None) for count in counts]
    return [Share(count, cores[sum(counts[:index]) :][:count]) for index, count in enumerate(counts)]


@dataclass(frozen=True)
class Recipe:
    folder: Path
    settings: PodSettings
    logs: LogSettings
    drain_seconds: float
    secret: str = field(repr=False)


class PodProcess:
    def __init__(self, role: Role, recipe: Recipe, share: Share) -> None:
        self.role = role
        self._recipe = recipe
        self._share = share
        self._delay_s = 0.0
        self._spawn()

    def _spawn(self) -> None:
        recipe, share, self._spawned_at = self._recipe, self._share, time.monotonic()
        values = asdict(replace(recipe.settings, threads=share.threads)) | asdict(recipe.logs)
        values |= {"host": "127.0.0.1", "port": 0, "drain_seconds": recipe.drain_seconds}
        options = [
            f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None
        ]
        # -P keeps the working directory off the child's import path.
        command = [
            sys.executable,
            "-P",
            "-m",
            "kvrelay",
            self.role,
            str(recipe.folder.absolute()),
            *options,
            "--supervised",
        ]
        environment = {name: value for name, value in os.environ.items() if name != "KVRELAY_HTTP_PORT"}
        environment["KVRELAY_POD_SECRET"] = recipe.secret  # any user can read a command line
        with _inherited_cores(share.cores):
            # In a session of its own, a Ctrl-C reaches only the parent, which stops the pods in good order.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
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
def launch(recipe: Recipe, counts: Mapping[Role, int]) -> Iterator[list[PodProcess]]:
    roles, settings = [role for role, count in counts.items() for _ in range(count)], recipe.settings
    shares = share_cores(len(roles), machine.allowed_cores(), machine.num_usable_cores(), settings.threads)
    pods: list[PodProcess] = []
    try:
        for index, (role, share) in enumerate(zip(roles, shares, strict=True)):
            own = replace(settings, pod_index=index, pod_count=len(roles))
            pods.append(PodProcess(role, replace(recipe, settings=own), share))
        yield pods
    finally:
        for pod in pods:
            pod.process.terminate()
        deadline = time.monotonic() + _STOP_GRACE_S
        for pod in pods:
            with contextlib.suppress(subprocess.TimeoutExpired):
                pod.process.wait(max(0, deadline - time.monotonic()))
            pod.process.kill()
            pod.process.wait()


@contextlib.contextmanager
def _inherited_cores(cores: list[int] | None) -> Iterator[None]:
    """A child starts on the cores of the thread that made it, and so does every thread of the child."""
    if cores is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
