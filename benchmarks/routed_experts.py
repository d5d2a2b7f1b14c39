"""What --return-routed-experts costs, as a gRPC client sees it."""

import argparse
import asyncio
import contextlib
import statistics
import time

import uvloop

from benchmarks import engine, servers
from benchmarks.race import print_table
from kvrelay import AsyncClient, Sampling
from kvrelay.process.launcher import shared_files

# Of each: its streams, their prompts' and their answers' tokens, and its turns in a round.
# Such short requests also overstate what the flag costs once for each request.
_WORKLOADS = {
    "One stream of 2 tokens": (1, 1, 2, 30),
    "16 streams of 1 token": (16, 1, 1, 6),
    "A prompt of 24 tokens": (1, 24, 1, 8),
}
# A pod claims its share of the cores for 20 ms after its last step. Without a longer pause, whichever pod
# came second in a turn would start on half of them.
_PAUSE_S = 0.03


def run(args: argparse.Namespace) -> None:
    """The cost is less than the machine's drift, so two pods on the same weights take many short turns."""
    model, addresses = args.experts_model, []
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(shared_files(num_ranks=1))
        for index, flags in enumerate([[], ["--return-routed-experts"]]):
            own = [f"--pod-index={index}", "--pod-count=2", "--kv-cache-tokens=8192", *flags]
            pod = stack.enter_context(servers.kvrelay("decode", model, *own, shared_files=files))
            router = stack.enter_context(servers.kvrelay("router", model, f"--decode={pod.address}", *flags))
            addresses.append(router.address)
        rows = uvloop.run(_measure(addresses, args.rounds))
    print_table(["Workload", "Without, ms", "With, ms", "Cost", "95% interval", "Turns"], rows)


async def _measure(addresses: list[str], num_rounds: int) -> list[list[object]]:
    rows: list[list[object]] = []
    async with AsyncClient(addresses[0]) as plain, AsyncClient(addresses[1]) as routed:
        vocab_size = (await plain.model_info()).vocab_size
        for name, (num_streams, num_prompt, num_answer, num_turns) in _WORKLOADS.items():
            sampling = Sampling(temperature=0, max_tokens=num_answer, ignore_eos=True)
            times: dict[AsyncClient, list[float]] = {plain: [], routed: []}
            for turn in range(1 + num_rounds * num_turns):
                prompts = [engine.random_prompt(num_prompt, vocab_size) for _ in range(num_streams)]
                for client in (plain, routed) if turn % 2 else (routed, plain):
                    await asyncio.sleep(_PAUSE_S)
                    started = time.perf_counter()
                    answers = await asyncio.gather(*(client.generate(each, sampling) for each in prompts))
                    times[client].append(1000 * (time.perf_counter() - started))
                    assert (answers[0].routed_experts is not None) == (client is routed)
            without, with_routes = (own[1:] for own in times.values())  # the first turn warms up
            costs = [ours / theirs - 1 for ours, theirs in zip(with_routes, without, strict=True)]
            cost, (low, high) = statistics.median(costs), _interval_of_median(costs)
            medians = map(statistics.median, (without, with_routes))
            rows.append([name, *medians, f"{cost:+.1%}", f"{low:+.1%} to {high:+.1%}", len(costs)])
    return rows


def _interval_of_median(values: list[float]) -> tuple[float, float]:
    """The number of values below the true median is binomial, with a deviation of half the count's root."""
    ranked, outside = sorted(values), max(0, int(len(values) / 2 - 0.98 * len(values) ** 0.5))
    return ranked[outside], ranked[-1 - outside]
