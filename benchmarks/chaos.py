"""Kills, freezes, drains and cuts off real pods under load. Every answer must be the undisturbed one.

The pods share weights, cores and pages, as those of `kvrelay serve` do. They have every cache tier, and the
files of their disk are damaged as they run.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from benchmarks import servers, tiny
from benchmarks.race import print_table
from benchmarks.relay import Relay
from kvrelay import AsyncClient, Completion, RequestError, Sampling
from kvrelay.process.launcher import shared_files

FAULTS = ("kill", "freeze", "drain", "cut")
_ROLES = ("prefill", "prefill", "decode", "decode")
_STREAMS = 16
_DAMAGE_PERIOD_S = 2.0
_MAX_GROWTH_BYTES = 64 << 20

Request = tuple[list[int], Sampling]


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    migrations: int = 0
    tier_hits: Counter[str] = field(default_factory=Counter)
    num_damages: int = 0
    growth_bytes: int = 0  # the most of any process, since the end of the undisturbed run


class Pod:
    """It comes back on another port, behind a relay whose address stays."""

    def __init__(
        self,
        index: int,
        model: Path,
        files: list[int],
        disk: Path,
        relay: Relay,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.role, self.relay = _ROLES[index], relay
        self.is_busy = False  # with a fault
        self._index, self._model, self._files, self._disk = index, model, files, disk
        self._running = stack.enter_context(contextlib.ExitStack())
        self.process: psutil.Process

    async def start(self) -> None:
        self._running.close()
        flags = ["--kv-cache-tokens=4096", "--draft-tokens=4", "--drain-seconds=0.2"]
        flags += [
            "--host-cache-mib=2",
            f"--disk-cache={self._disk}",
            "--disk-cache-mib=32",
            "--peer-cache=on",
        ]
        flags += [f"--pod-index={self._index}", f"--pod-count={len(_ROLES)}"]
        starting = servers.kvrelay(self.role, str(self._model), *flags, shared_files=self._files)
        server = await asyncio.to_thread(self._running.enter_context, starting)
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


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        outcome = uvloop.run(
            play(tiny.make_tiny(Path(folder)), num_requests=2000, num_faults=50, seed=args.seed)
        )
    faults = ", ".join(f"{count} {fault}" for fault, count in sorted(outcome.faults.items()))
    row = [
        args.seed,
        faults,
        outcome.num_damages,
        outcome.migrations,
        ", ".join(f"{count} {tier}" for tier, count in sorted(outcome.tier_hits.items())),
        len(outcome.problems),
        outcome.growth_bytes / 1e6,
        time.monotonic() - started,
    ]
    print_table(
        ["Seed", "Faults", "Damages", "Migrations", "Tier hits", "Problems", "Memory growth, MB", "Seconds"],
        [row],
    )
    if outcome.problems:
        sys.exit("\n".join(outcome.problems))


async def play(model: Path, *, num_requests: int, num_faults: int, seed: int) -> Outcome:
    chance, outcome = random.Random(seed), Outcome()
    requests = [_request(chance) for _ in range(num_requests)]
    for number in range(_STREAMS, num_requests, 3):  # these return to an earlier prompt
        requests[number] = chance.choice(requests[max(0, number - 200) : number])[0], requests[number][1]
    async with contextlib.AsyncExitStack() as stack:
        files = stack.enter_context(shared_files(num_ranks=1))
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pods = [
            Pod(index, model, files, disk, await stack.enter_async_context(Relay(0).listening()), stack)
            for index in range(len(_ROLES))
        ]
        await asyncio.gather(*(pod.start() for pod in pods))
        flags = [f"--{pod.role}={pod.relay.address}" for pod in pods]
        flags += ["--prefill-chunk-size=64", "--local-prefill-tokens=64"]
        router = await asyncio.to_thread(stack.enter_context, servers.kvrelay("router", str(model), *flags))
        client = await stack.enter_async_context(AsyncClient(router.address))

        def memory() -> list[int]:
            return [each.memory_info().rss for each in (router.process, *(pod.process for pod in pods))]

        # The salt keeps this run's pages from the next.
        expected = await _ask_all(
            client, [(prompt, replace(own, cache_salt="calm")) for prompt, own in requests]
        )
        await _wait_until_idle(router)
        before, answered = memory(), asyncio.Semaphore(0)
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(_ask_all(client, requests, answered))
            tasks.create_task(_damage(disk, random.Random(seed), asking, outcome))
            for number in range(num_faults):
                for _ in range(num_requests // (num_faults + 1)):
                    await answered.acquire()
                while not (victims := [pod for pod in pods if not pod.is_busy]):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                pod, fault = chance.choice(victims), FAULTS[number % len(FAULTS)]
                pod.is_busy = True
                outcome.faults[fault] += 1
                tasks.create_task(pod.suffer(fault, freeze_s=chance.choice([2, 10])))
        await _wait_until_idle(router)
        outcome.growth_bytes = max(now - then for now, then in zip(memory(), before, strict=True))

    for number, (calm, answer) in enumerate(zip(expected, asking.result(), strict=True)):
        if isinstance(calm, RequestError) or isinstance(answer, RequestError):
            outcome.problems.append(
                f"request {number} failed: {calm if isinstance(calm, RequestError) else answer}"
            )
        elif _essence(answer) != _essence(calm):
            outcome.problems.append(f"request {number} got another answer: {answer.trace}")
        else:
            outcome.migrations += answer.trace.migrations
            outcome.tier_hits.update(filter(None, [answer.trace.cache_tier]))
    if outcome.growth_bytes > _MAX_GROWTH_BYTES:
        outcome.problems.append(f"a process has grown by {outcome.growth_bytes} bytes")
    return outcome


async def _damage(disk: Path, chance: random.Random, until: asyncio.Task[Any], outcome: Outcome) -> None:
    while not (await asyncio.wait([until], timeout=_DAMAGE_PERIOD_S))[0]:
        _damage_files(disk, chance)
        outcome.num_damages += 1


def _damage_files(disk: Path, chance: random.Random) -> None:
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


def _request(chance: random.Random) -> Request:
    prompt = [chance.randrange(4)] * chance.choice([0, 100]) + chance.choices(
        range(256), k=chance.randint(1, 300)
    )
    plain = Sampling(max_tokens=chance.randint(1, 150), seed=chance.getrandbits(32), logprobs=1)
    return prompt, chance.choice(
        [
            replace(plain, temperature=0),
            replace(plain, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.5),
            replace(plain, n=3, stop=["a", "Z"], prompt_logprobs=1),
            replace(plain, regex="([a-d]{3}-[0-9]){5,12}"),
        ]
    )


def _essence(answer: Completion) -> object:
    """Cache hits are left out, since a pod that was killed has lost its cache."""
    return answer.choices, answer.prompt_logprobs, replace(answer.usage, cached_tokens=0)


async def _ask_all(
    client: AsyncClient, requests: list[Request], answered: asyncio.Semaphore | None = None
) -> list[Completion | RequestError]:
    streams = asyncio.Semaphore(_STREAMS)

    async def ask(request: Request) -> Completion | RequestError:
        try:
            async with streams:
                return await client.generate(*request, timeout=300)
        except RequestError as error:
            return error
        finally:
            if answered:
                answered.release()

    return await asyncio.gather(*map(ask, requests))


async def _wait_until_idle(router: servers.Server) -> None:
    """Raises TimeoutError if a pod stays unready, or keeps a request or a page."""
    async with asyncio.timeout(60), aiohttp.ClientSession() as session:
        while True:
            async with session.get(f"{router.url}/status") as reply:
                pods = (await reply.json())["pods"]
            busy = [pod["running"] + pod["waiting"] + pod["routed"] + pod["pages"]["held"] for pod in pods]
            if all(pod["ready"] for pod in pods) and not any(busy):
                return
            await asyncio.sleep(0.1)
