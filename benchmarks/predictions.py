"""The router's predictions against real processes: a prefill and a decode pod, with half the cores each."""

import argparse
import asyncio
import contextlib
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import uvloop

from benchmarks import engine, servers
from benchmarks.race import print_table
from kvrelay import AsyncClient, Sampling
from kvrelay.bench.workloads import WORKLOADS

_TTFT_TARGET_MS = 2000
_LOAD_SECONDS, _LOAD_TOKENS, _ANSWER_TOKENS = 12, 256, 8


def run(args: argparse.Namespace) -> None:
    with _one_and_one(args) as router:
        rows, alone_ms = uvloop.run(_first_tokens(router, args.rounds))
    print_table(["First token, ms", "Predicted", "Measured", "Ratio"], rows)
    rows = []
    for load in (0.5, 1.0, 2.5):  # in prefill pods that the prompts alone would keep busy
        with _one_and_one(args) as router:
            rows.append(uvloop.run(_under_load(router, 1000 * load / alone_ms)))
    print_table(["Requests a second", f"First token within {_TTFT_TARGET_MS} ms", "Desired pods"], rows)


@contextlib.contextmanager
def _one_and_one(args: argparse.Namespace) -> Iterator[servers.Server]:
    threads = f"--threads={max(1, args.threads // 2)}"
    with (
        servers.kvrelay("prefill", args.model, threads) as prefill,
        servers.kvrelay("decode", args.model, threads) as decode,
    ):
        pods = f"--prefill={prefill.address}", f"--decode={decode.address}"
        with servers.kvrelay("router", args.model, *pods, f"--ttft-target-ms={_TTFT_TARGET_MS}") as router:
            yield router


async def _ask(
    client: AsyncClient, num_tokens: int, max_tokens: int = 1, after_s: float = 0
) -> tuple[float, float]:
    """The predicted and the measured ms to the first token."""
    await asyncio.sleep(after_s)
    prompt, sent, arrivals = engine.random_prompt(num_tokens, 1000), time.perf_counter(), []
    async for delta in client.stream(prompt, Sampling(max_tokens=max_tokens, ignore_eos=True)):
        arrivals.append(time.perf_counter())
        trace = delta.trace
    predicted = trace and re.search(rf"(\d+) ms if {trace.placement}", trace.placement_reason)
    if not predicted:
        raise RuntimeError(f"the trace has no prediction: {trace}")
    return float(predicted[1]), 1000 * (arrivals[0] - sent)


async def _first_tokens(router: servers.Server, rounds: int) -> tuple[list[list[object]], float]:
    """Also the ms of a prompt of `_LOAD_TOKENS`."""
    found: dict[str, list[tuple[float, float]]] = {}
    async with AsyncClient(router.address) as client:
        for _ in range(rounds):
            for length in (32, _LOAD_TOKENS, 1024):
                found.setdefault(f"{length} tokens, alone", []).append(await _ask(client, length))
        streams = [asyncio.create_task(_ask(client, 32, 4000)) for _ in range(4)]
        for _ in range(rounds):
            for length in (32, 1024):
                pair = await _ask(client, length, after_s=0.5)
                found.setdefault(f"{length} tokens, beside four streams", []).append(pair)
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)
    medians = {name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in found.items()}
    rows: list[list[object]] = [[name, *ms, f"{ms[0] / ms[1]:.2f}"] for name, ms in medians.items()]
    return rows, medians[f"{_LOAD_TOKENS} tokens, alone"][1]


async def _under_load(router: servers.Server, rate: float) -> list[object]:
    times = replace(WORKLOADS["poisson"], requests=round(rate * _LOAD_SECONDS), rate=rate).send_times()
    async with AsyncClient(router.address) as client:
        pairs = await asyncio.gather(*(_ask(client, _LOAD_TOKENS, _ANSWER_TOKENS, at_s) for at_s in times))
    in_time = statistics.fmean(measured <= _TTFT_TARGET_MS for _, measured in pairs)
    desired = (router.metric("kvrelay_router_desired_pods", role=role) for role in ("prefill", "decode"))
    return [rate, f"{in_time:.0%}", "+".join(f"{count:.0f}" for count in desired)]
