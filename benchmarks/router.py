"""How many tokens a second one router can carry: its tokens over its own CPU time, which one core bounds."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import engine, servers, tiny
from benchmarks.race import print_table
from kvrelay.bench import targets
from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity, Load, PodInfo, Report
from kvrelay_core.settings import Role, RouterSettings
from router_service.fleet.placement import place
from router_service.fleet.registry import Registry

_STREAMS, _TOKENS = 128, 200


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        model = str(tiny.make_tiny(Path(folder)))
        with servers.kvrelay("serve", model, "--prefill-pods=0", "--threads=1") as router:
            rows = [
                [name, statistics.median(uvloop.run(_rate(router, name)) for _ in range(args.rounds))]
                for name in ("gRPC", "HTTP")
            ]
    print_table([f"{_STREAMS} streams", "Tokens for each second of the router's CPU time"], rows)
    print_table(
        ["Pods", "Microseconds to place a 2048-token prompt"], [[n, _placing_us(n)] for n in (2, 20, 200)]
    )


async def _rate(router: servers.Server, api: str) -> float:
    connect: contextlib.AbstractAsyncContextManager[targets.Target]
    connect = targets.over_grpc(router.address) if api == "gRPC" else targets.over_http(router.url)
    async with connect as target:
        records, before = [targets.Record() for _ in range(_STREAMS)], sum(router.process.cpu_times()[:2])
        await asyncio.gather(
            *(target.complete(f"Stream {at}", _TOKENS, own) for at, own in enumerate(records))
        )
    seconds: float = sum(router.process.cpu_times()[:2]) - before
    if errors := [record.error for record in records if record.error]:
        raise RuntimeError(errors[0])
    return sum(record.output_tokens for record in records) / seconds


def _placing_us(num_pods: int) -> float:
    """Every pod has the first half of the prompt."""
    registry, prompt, times = Registry(""), engine.random_prompt(2048, 1000), []
    hashes = PageHashes(prompt, 16)
    roles: list[Role] = ["prefill", "decode"]
    for role in roles * (num_pods // 2):
        info = PodInfo(role, str(len(registry.pods)), Identity("", "", "", 16, "", "", ""), 4096)
        registry.apply(
            registry.add(role, ""), Report(0, Load(), tuple(hashes[page] for page in range(64)), info=info)
        )
    for _ in range(200):
        started = time.perf_counter()
        place(prompt, registry.ready("decode"), registry.ready("prefill"), RouterSettings(), reads_cache=True)
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)
