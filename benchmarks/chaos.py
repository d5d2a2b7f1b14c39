"""Kills, freezes, drains and cuts off real pods under load. Every answer must be the undisturbed one.

Two routers share four pods, over mutual TLS. The pods share weights, cores and pages, as those of `kvrelay
serve` do. They have a draft model and every cache tier, and the files of their disk are damaged as they run.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from benchmarks import servers, tiny
from benchmarks.faults import FAULTS, Pod, damage_files
from benchmarks.race import print_table
from benchmarks.relay import Relay
from benchmarks.tls import mutual_tls_flags
from kvrelay import AsyncClient, Completion, RequestError, Sampling
from kvrelay.process.launcher import shared_files

_ROLES = ("prefill", "prefill", "decode", "decode")
_POD_FLAGS = ["--kv-cache-tokens=4096", "--draft-tokens=4", "--drain-seconds=0.2"]
_POD_FLAGS += ["--host-cache-mib=2", "--disk-cache-mib=32", "--peer-cache=on"]
_STREAMS = 16
_ANSWERS_PER_FAULT = 16
_DAMAGE_PERIOD_S = 2.0
_MAX_GROWTH_BYTES = 64 << 20
_MAX_GROWTH_DESCRIPTORS = 64  # pods keep the connections of past transfers

Request = tuple[list[int], Sampling]
Answer = Completion | RequestError


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    num_answers: int = 0
    migrations: int = 0
    accepted_drafts: int = 0
    tier_hits: Counter[str] = field(default_factory=Counter)
    num_damages: int = 0
    # The most of any process, since the end of the undisturbed run.
    growth_bytes: int = 0
    growth_descriptors: int = 0

    def judge(self, number: int, calm: Answer, answer: Answer) -> None:
        self.num_answers += 1
        if isinstance(calm, RequestError) or isinstance(answer, RequestError):
            self.problems.append(
                f"request {number} failed: {calm if isinstance(calm, RequestError) else answer}"
            )
        elif _essence(answer) != _essence(calm):
            self.problems.append(f"request {number} got another answer: {answer.trace}")
        else:
            self.migrations += answer.trace.migrations
            self.accepted_drafts += answer.trace.accepted_tokens
            self.tier_hits.update(filter(None, [answer.trace.cache_tier]))

    def judge_growth(self, before: list[tuple[int, int]], after: list[tuple[int, int]]) -> None:
        pairs = list(zip(before, after, strict=True))
        self.growth_bytes, self.growth_descriptors = (
            max(new[at] - old[at] for old, new in pairs) for at in (0, 1)
        )
        if self.growth_bytes > _MAX_GROWTH_BYTES or self.growth_descriptors > _MAX_GROWTH_DESCRIPTORS:
            self.problems.append(f"bytes and descriptors have grown from {before} to {after}")


@dataclass(frozen=True)
class _Fleet:
    pods: list[Pod]
    routers: list[servers.Server]
    clients: list[AsyncClient]
    disk: Path

    async def ask_all(
        self, requests: Iterator[tuple[int, Request]], hear: Callable[[int, Answer], None]
    ) -> None:
        async def stream(client: AsyncClient) -> None:
            for number, request in requests:
                try:
                    hear(number, await client.generate(*request, timeout=300))
                except RequestError as error:
                    hear(number, error)

        await asyncio.gather(*(stream(self.clients[at % len(self.clients)]) for at in range(_STREAMS)))

    async def sizes_when_idle(self) -> list[tuple[int, int]]:
        """Each process's bytes and descriptors."""
        for router in self.routers:
            await _wait_until_idle(router)
        processes = [router.process for router in self.routers] + [pod.process for pod in self.pods]
        return [(each.memory_info().rss, each.num_fds()) for each in processes]


def run(args: argparse.Namespace) -> None:
    """Each kind of cache gets its share of the faults, and another kind drafts for it."""
    rows, problems = [], []
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        models = [tiny.make_tiny(Path(folder, family), family) for family in tiny.FAMILIES]
        for model, draft in zip(models, [models[-1], *models], strict=False):
            started, num_faults = time.monotonic(), -(-args.faults // len(models))
            own = uvloop.run(play(model, draft, num_requests=400, num_faults=num_faults, seed=args.seed))
            counts = [
                own.faults.total(),
                own.num_damages,
                own.num_answers,
                own.migrations,
                own.accepted_drafts,
            ]
            hits = ", ".join(f"{count} {tier}" for tier, count in sorted(own.tier_hits.items()))
            growth = f"{own.growth_bytes / 1e6:.1f} MB, {own.growth_descriptors} descriptors"
            rows.append([model.name, *counts, hits, len(own.problems), growth, time.monotonic() - started])
            problems += own.problems
    counted = ["Faults", "Damages", "Answers", "Migrations", "Accepted drafts", "Tier hits", "Problems"]
    print_table(["Model", *counted, "Growth", "Seconds"], rows)
    if problems:
        sys.exit("\n".join(problems))


async def play(model: Path, draft: Path, *, num_requests: int, num_faults: int, seed: int) -> Outcome:
    """The same requests come round until the last fault is over."""
    chance, outcome, expected = random.Random(seed), Outcome(), dict[int, Answer]()
    requests = [_request(chance) for _ in range(num_requests)]
    for number in range(_STREAMS, num_requests, 3):  # these return to an earlier prompt
        requests[number] = chance.choice(requests[max(0, number - 200) : number])[0], requests[number][1]

    def salted(salt: str) -> Iterator[tuple[int, Request]]:
        """The salt keeps one round's pages from the next."""
        return enumerate((prompt, replace(own, cache_salt=salt)) for prompt, own in requests)

    async with _deploy(model, draft) as fleet:
        await fleet.ask_all(salted("calm"), expected.__setitem__)
        before = await fleet.sizes_when_idle()
        async with asyncio.TaskGroup() as tasks:
            disturbing = tasks.create_task(_disturb(fleet.pods, num_faults, chance, outcome))
            tasks.create_task(_damage(fleet.disk, random.Random(seed), disturbing, outcome))
            rounds = itertools.chain.from_iterable(salted(str(number)) for number in itertools.count())
            await fleet.ask_all(
                itertools.takewhile(lambda _: not disturbing.done(), rounds),
                lambda number, answer: outcome.judge(number, expected[number], answer),
            )
        outcome.judge_growth(before, await fleet.sizes_when_idle())
    return outcome


@contextlib.asynccontextmanager
async def _deploy(model: Path, draft: Path) -> AsyncIterator[_Fleet]:
    async with contextlib.AsyncExitStack() as stack:
        files, pods = stack.enter_context(shared_files(num_ranks=1)), []
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tls, disk = mutual_tls_flags(folder), folder / "cache"
        for index, role in enumerate(_ROLES):
            flags = [*_POD_FLAGS, *tls, f"--disk-cache={disk}", f"--draft-model={draft}"]
            flags += [f"--pod-index={index}", f"--pod-count={len(_ROLES)}"]
            launch = partial(servers.kvrelay, role, str(model), *flags, shared_files=files)
            pods.append(Pod(launch, await stack.enter_async_context(Relay(0).listening()), stack))
        await asyncio.gather(*(pod.start() for pod in pods))
        flags = [f"--{role}={pod.relay.address}" for role, pod in zip(_ROLES, pods, strict=True)]
        flags += ["--prefill-chunk-size=64", "--local-prefill-tokens=64", *tls]
        starts = [servers.kvrelay("router", str(model), *flags) for _ in range(2)]
        routers = await asyncio.gather(*(asyncio.to_thread(stack.enter_context, each) for each in starts))
        clients = [await stack.enter_async_context(AsyncClient(router.address)) for router in routers]
        yield _Fleet(pods, routers, clients, disk)


async def _disturb(pods: list[Pod], num_faults: int, chance: random.Random, outcome: Outcome) -> None:
    """Faults overlap, and may take all pods at once."""
    async with asyncio.TaskGroup() as tasks:
        for fault in itertools.islice(itertools.cycle(FAULTS), num_faults):
            due = outcome.num_answers + _ANSWERS_PER_FAULT
            while outcome.num_answers < due or all(pod.is_busy for pod in pods):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            pod = chance.choice([pod for pod in pods if not pod.is_busy])
            pod.is_busy = True
            outcome.faults[fault] += 1
            tasks.create_task(pod.suffer(fault, freeze_s=chance.choice([2, 10])))


async def _damage(disk: Path, chance: random.Random, until: asyncio.Task[None], outcome: Outcome) -> None:
    while not (await asyncio.wait([until], timeout=_DAMAGE_PERIOD_S))[0]:
        damage_files(disk, chance)
        outcome.num_damages += 1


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
