"""The workloads: which requests are sent, and when."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Result, Targets, summarize
from kvrelay.bench.targets import Record, Target

_SHARED_PERCENT = 96
_LONG_PROMPTS = 2
_LIVE_PROMPT_TOKENS = 32
_LIVE_AFTER_TOKENS = 4
_RETURNS = 2  # of each chat
_MESSAGE_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    rate: float | None = None  # requests a second

    @property
    def shared_tokens(self) -> int:
        return self.prompt_tokens * _SHARED_PERCENT // 100 if self.name == "shared" else 0

    def send_times(self) -> list[float]:
        """Uniform times make a Poisson process of exactly its rate. They are the same in every run."""
        draws, span = random.Random(0), (self.requests - 1) / self.rate if self.rate else 0
        return sorted([0, span, *(draws.uniform(0, span) for _ in range(self.requests - 2))])[: self.requests]

    @property
    def num_awaited(self) -> int:
        return {"stall": _LONG_PROMPTS, "chats": (1 + _RETURNS) * self.requests}.get(self.name, self.requests)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("single", 1, 256, 128),
        Workload("batch", 16, 256, 128),
        Workload("prompt", 1, 2048, 1),
        Workload("shared", 8, 1600, 16),
        # The live streams, the length of the long prompts, and the most that a stream writes.
        Workload("stall", 4, 2048, 2048),
        Workload("chats", 8, 1024, 16),
        Workload("poisson", 32, 256, 64),
    )
}


@dataclass
class Driver:
    target: Target
    prompts: Prompts
    targets: Targets = field(default_factory=Targets)
    on_request_end: Callable[[], None] = lambda: None

    async def warm_up(self) -> str | None:
        """Return the error, if the server can't do even this."""
        await self.target.complete(self.prompts.make(100), 4, record := Record())
        return record.error

    async def run(self, workload: Workload) -> Result:
        if workload.name == "stall":
            return await self._stall(workload)
        if workload.name == "chats":
            return await self._chats(workload)
        make, length = self.prompts.make, workload.prompt_tokens
        prefix = make(workload.shared_tokens) if workload.shared_tokens else ""
        texts = [make(length, prefix) for _ in range(workload.requests)]
        tasks, started = [], time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for text, due in zip(texts, workload.send_times(), strict=True):
                if due:  # however the server is doing
                    await asyncio.sleep(started + due - time.perf_counter())
                tasks.append(group.create_task(self._send(text, workload.output_tokens)))
        return summarize(workload.name, workload.rate, [task.result() for task in tasks], self.targets)

    async def _send(self, text: str, output_tokens: int) -> Record:
        await self.target.complete(text, output_tokens, record := Record())
        self.on_request_end()
        return record

    async def _chats(self, workload: Workload) -> Result:
        """Each chat returns after all the others. Their first turns count only if they fail."""
        texts = [self.prompts.make(workload.prompt_tokens) for _ in range(workload.requests)]
        records = []
        for turn in range(1 + _RETURNS):
            messages = [self.prompts.make(_MESSAGE_TOKENS) for _ in texts]
            for chat, message in enumerate(messages):
                record = await self._send(texts[chat], workload.output_tokens)
                texts[chat] += f"{record.text}\n{message}"
                records += [record] * bool(turn or record.error)
        return summarize(workload.name, None, records, self.targets)

    async def _stall(self, workload: Workload) -> Result:
        """Long prompts arrive in turn beside live streams. The gaps are the streams', while that lasts."""
        texts = [self.prompts.make(workload.prompt_tokens) for _ in range(_LONG_PROMPTS)]
        live = [Record() for _ in range(workload.requests)]
        streams = [
            asyncio.create_task(
                self.target.complete(self.prompts.make(_LIVE_PROMPT_TOKENS), workload.output_tokens, record)
            )
            for record in live
        ]

        async def until_all(condition: Callable[[list[float]], bool]) -> None:
            for task, record in zip(streams, live, strict=True):
                while not (task.done() or condition(record.arrivals)):
                    await asyncio.wait([task], timeout=0.01)

        try:
            await until_all(lambda arrivals: len(arrivals) >= _LIVE_AFTER_TOKENS)
            long = [await self._send(text, 1) for text in texts]
            end = time.perf_counter()
            await until_all(lambda arrivals: arrivals[-1] > end)  # or the last gap would be missed
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.wait(streams)
        for record in live:
            if not record.error and record.arrivals[-1] <= end:
                record.error = "a live stream ended before the long prompts did; raise --output-tokens"
        return summarize(workload.name, None, long, self.targets, beside=live)


def resize(workload: Workload, **sizes: int | None) -> Workload:
    return replace(workload, **{name: size for name, size in sizes.items() if size is not None})  # type: ignore[arg-type]
