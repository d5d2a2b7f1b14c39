"""What the chaos run does to pods and to their disk."""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.relay import Relay

FAULTS = ("kill", "freeze", "drain", "cut")


class Pod:
    """It comes back on another port, behind a relay whose address stays."""

    def __init__(
        self,
        launch: Callable[[], contextlib.AbstractContextManager[servers.Server]],
        relay: Relay,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.relay = relay
        self.is_busy = False  # with a fault
        self._launch = launch
        self._running = stack.enter_context(contextlib.ExitStack())
        self.process: psutil.Process

    async def start(self) -> None:
        self._running.close()
        server = await asyncio.to_thread(self._running.enter_context, self._launch())
        self.process, self.relay.target_port = server.process, int(server.address.rpartition(":")[2])

    async def suffer(self, fault: str, freeze_s: float) -> None:
        if fault == "cut":
            self.relay.cut()
            await asyncio.sleep(1)
        elif fault == "freeze":
            self.process.suspend()
            try:
                await asyncio.sleep(freeze_s)
            finally:
                self.process.resume()
        else:
            (self.process.kill if fault == "kill" else self.process.terminate)()
            await asyncio.to_thread(self.process.wait)
            await self.start()
        self.is_busy = False


def damage_files(disk: Path, chance: random.Random) -> None:
    for path in disk.glob("*/*"):
        kind = chance.choice(["overwrite"] * 6 + ["truncate", "delete"])
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:  # a pod may be replacing it
            size = file.seek(0, os.SEEK_END)
            if kind == "delete":
                path.unlink()
            elif kind == "truncate":
                file.truncate(chance.randint(0, size))
            else:
                for _ in range(8):
                    file.seek(chance.randint(0, size))
                    file.write(chance.randbytes(16))
