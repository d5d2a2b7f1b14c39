"""How a server's time and memory grow with one list of prompts, and how long a chat waits behind it."""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks import servers, tiny
from benchmarks.race import print_table

_SIZES = (100, 250, 500, 1000)
# The pool holds 16 of the prompts, so nearly all of a list waits.
_LAYOUTS = {"Colocated": ["--prefill-pods=0"], "Split": ["--local-prefill-tokens=0"]}
_POOL = "--kv-cache-tokens=256"


def run(args: argparse.Namespace) -> None:
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        model = str(tiny.make_tiny(Path(folder)))
        for layout, flags in _LAYOUTS.items():
            with servers.kvrelay("serve", model, _POOL, *flags) as server:
                uvloop.run(_burst(server, 20))
                calm_bytes = server.memory_bytes()
                for size in _SIZES:
                    decisions, cpu_s = (
                        server.metric("kvrelay_router_chunk_decisions_total"),
                        _cpu_seconds(server),
                    )
                    burst_s, chat_s = uvloop.run(_burst(server, size))
                    rows.append(
                        [
                            layout,
                            size,
                            burst_s,
                            1000 * (_cpu_seconds(server) - cpu_s) / size,
                            round(server.metric("kvrelay_router_chunk_decisions_total") - decisions),
                            (server.memory_bytes() - calm_bytes) / 1e6,
                            1000 * chat_s,
                        ]
                    )
    print_table(
        [
            "Layout",
            "Prompts",
            "Seconds",
            "CPU ms for each",
            "Chunk decisions",
            "Growth, MB",
            "Another request, ms",
        ],
        rows,
    )


async def _burst(server: servers.Server, size: int) -> tuple[float, float]:
    """The seconds of the list, and of one request that is sent once the list has had its first token."""
    prompts = [random.choices(range(tiny.VOCAB_SIZE - 1), k=2) for _ in range(size)]
    url, body = f"{server.url}/v1/completions", {"max_tokens": 8, "ignore_eos": True}

    async def seconds_of_another() -> float:
        sent = time.perf_counter()
        async with session.post(url, json=body | {"prompt": "Hi"}):
            return time.perf_counter() - sent

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        started = time.perf_counter()
        async with session.post(url, json=body | {"prompt": prompts, "stream": True}) as reply:
            await reply.content.readline()
            other = asyncio.create_task(seconds_of_another())
            if (num_done := (await reply.read()).count(b'"length"')) != size:
                raise RuntimeError(f"{num_done} of {size} prompts were answered")
            return time.perf_counter() - started, await other


def _cpu_seconds(server: servers.Server) -> float:
    return sum(each.cpu_times().user + each.cpu_times().system for each in server.processes())
