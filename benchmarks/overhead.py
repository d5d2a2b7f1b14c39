"""What a decode step costs besides its kernels: in the engine, and as a gRPC client sees it."""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

import uvloop

from benchmarks import engine, metadata, servers
from benchmarks.race import print_table
from kvrelay import AsyncClient, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.settings import PodSettings
from pod_engine.loading.loader import LoadedModel, load_model

_CONTEXT, _STEPS = 48, 32
_GREEDY = Sampling(temperature=0, max_tokens=_STEPS + 16, ignore_eos=True)
_TOP_P = replace(_GREEDY, temperature=0.8, top_p=0.9)


def run(args: argparse.Namespace) -> None:
    """The machine's speed drifts, so bare and served steps take many short turns."""
    model = load_model(open_checkpoint(args.model, weights=True), PodSettings(draft_tokens=0))

    async def measure(address: str, rows: int) -> list[object]:
        async with AsyncClient(address) as client:
            prompts = [engine.random_prompt(_CONTEXT, model.vocab_size) for _ in range(rows)]
            turns = []
            for turn in range(4 * args.rounds):
                order = (_TOP_P, _GREEDY) if turn % 2 else (_GREEDY, _TOP_P)
                bare = _kernel_seconds(model, rows)
                served = {each.top_p: await _served_seconds(client, prompts, each) for each in order}
                turns.append((bare, served[_GREEDY.top_p], served[_TOP_P.top_p]))
        outside = statistics.median(1 - bare / greedy for bare, greedy, _ in turns)
        top_p = statistics.median(sampled / greedy - 1 for _, greedy, sampled in turns)
        bare, greedy, _ = (1000 * statistics.median(column) for column in zip(*turns, strict=True))
        return [rows, bare, greedy, f"{outside:.1%}", f"{top_p:+.1%}"]

    with servers.kvrelay("serve", args.model, "--prefill-pods=0") as server:
        rows = [uvloop.run(measure(server.address, count)) for count in (1, 32)]
    print_table(
        ["Streams", "Kernels, ms", "Served step, ms", "Outside kernels", "Top-p against greedy"], rows
    )

    timings = metadata.measure(model)
    share, ratio = timings.ours / timings.step, timings.per_row / timings.ours
    print(f"Metadata, {metadata.ROWS} decode rows: {timings.ours * 1e6:.0f} us, {share:.2%} of its step")
    print(f"That is {ratio:.1f}x as fast as a tensor for each row")


def _kernel_seconds(model: LoadedModel, rows: int) -> float:
    """The forward and the head, back to back, at the mean context of the served steps."""
    for row in range(rows):
        engine.submit(model, str(row), _CONTEXT + _STEPS // 2, 2 * _STEPS)
    while model.scheduler.load().backlog_tokens:
        engine.step(model)
    forward, spans = model.runner.forward, model.scheduler.plan().spans
    assert len(spans) == rows
    forward.prepare(spans)
    times = []
    for _ in range(_STEPS + 1):
        times.append(time.perf_counter())
        forward.logits(forward.launch())
    for row in range(rows):
        model.scheduler.cancel(str(row))
    return _mean_gap(times)


async def _served_seconds(client: AsyncClient, prompts: list[tuple[int, ...]], sampling: Sampling) -> float:
    async def arrivals(prompt: tuple[int, ...]) -> list[float]:
        return [time.perf_counter() async for _ in client.stream(prompt, sampling)]

    streams = await asyncio.gather(*map(arrivals, prompts))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    return _mean_gap([at for at in streams[0] if start <= at <= end])


def _mean_gap(times: list[float]) -> float:
    return (times[-1] - times[0]) / (len(times) - 1)
