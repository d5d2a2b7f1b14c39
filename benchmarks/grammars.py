"""What slow grammars cost other requests, and what an ordinary one costs its own."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

import psutil
import uvloop

from benchmarks import servers
from benchmarks.race import print_table
from benchmarks.servers import Server
from kvrelay import AsyncClient, RequestError, Sampling

_PROMPT = "Describe a few cities as JSON."
_PLAIN = Sampling(max_tokens=64, temperature=0, ignore_eos=True)
_LONG_REGEX = Sampling(regex="a{200000}", max_tokens=16)
_YES_OR_NO = Sampling(choice=["yes", "no"])
_CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "population": {"type": "integer"}},
    "required": ["name", "population"],
    "additionalProperties": False,
}
_LOOK_PERIOD_S = 0.5


def run(args: argparse.Namespace) -> None:
    _measure(args, lambda client, server: _ordinary(client, server, args.rounds))


def run_slow(args: argparse.Namespace) -> None:
    _measure(args, lambda client, _: _slow(client))


def run_bursts(args: argparse.Namespace) -> None:
    _measure(args, _bursts)


def _measure(args: argparse.Namespace, measure: Callable[[AsyncClient, Server], Awaitable[None]]) -> None:
    async def connect(server: Server) -> None:
        async with AsyncClient(server.address) as client:
            await client.generate(_PROMPT, replace(_PLAIN, max_tokens=1))
            seconds = await _seconds(client, _YES_OR_NO)
            print(f"Grammars, {args.model}. The server's first, a choice, took {1000 * seconds:.0f} ms")
            await measure(client, server)

    flags = ["--prefill-pods=0", f"--threads={args.threads}", "--draft-tokens=4"]
    with servers.kvrelay("serve", args.model, *flags) as server:
        uvloop.run(connect(server))


async def _ordinary(client: AsyncClient, server: Server, rounds: int) -> None:
    async def stream(sampling: Sampling, first_ms: list[float]) -> list[int]:
        started, token_ids = time.perf_counter(), list[int]()
        async for delta in client.stream(_PROMPT, sampling):
            if not token_ids:
                first_ms.append(1000 * (time.perf_counter() - started))
            token_ids += delta.token_ids
        return token_ids

    rows, numbers = [], itertools.count()
    for num_streams, is_new in itertools.product((1, 16), (False, True)):
        rates, first_ms, answers = [], list[float](), []
        for _ in range(rounds * (3 if num_streams == 1 else 1)):
            samplings = [_cities(next(numbers) if is_new else 0) for _ in range(num_streams)]
            started = time.perf_counter()
            answers = await asyncio.gather(*(stream(each, first_ms) for each in samplings))
            rates.append(sum(map(len, answers)) / (time.perf_counter() - started))
        figures = [statistics.median(first_ms), statistics.median(rates), _pss_mib(server)]
        rows.append([num_streams, "New" if is_new else "Repeated", *figures, zlib.crc32(b"%a" % answers)])
    print_table(["Streams", "Schema", "First token, ms", "Tokens/s", "PSS, MiB", "Tokens' checksum"], rows)


def _cities(number: int) -> Sampling:
    """Each number gives another grammar, with the same first tokens."""
    schema = {"type": "array", "items": _CITY, "minItems": 20 + number % 30, "maxItems": 50 + number // 30}
    return Sampling(json_schema=json.dumps(schema), max_tokens=64, temperature=0)


async def _bursts(client: AsyncClient, server: Server) -> None:
    rows, one_token = [], replace(_YES_OR_NO, max_tokens=1)
    for name, samplings in {
        "One request of 128 choices": [replace(one_token, n=128)],
        "1,000 requests, one grammar": [one_token] * 1000,
        "1,000 requests, 1,000 grammars": [replace(one_token, choice=["no", f"{i}"]) for i in range(1000)],
    }.items():
        started, num_processes, pss = time.perf_counter(), 0, 0.0
        burst = asyncio.gather(*(client.generate("Hi", each) for each in samplings))
        while not burst.done():
            await asyncio.wait([burst], timeout=_LOOK_PERIOD_S)
            num_processes = max(num_processes, 1 + len(server.process.children(recursive=True)))
            pss = max(pss, _pss_mib(server))
        burst.result()
        rows.append([name, time.perf_counter() - started, num_processes, pss])
    print_table(["Burst", "Seconds", "Most processes seen", "Highest PSS seen, MiB"], rows)


def _pss_mib(server: Server) -> float:
    total = 0
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


async def _slow(client: AsyncClient) -> None:
    waits: list[list[object]] = []
    await _note(waits, client, "A choice", _YES_OR_NO)
    gaps = [
        ["Nothing", await _worst_gap_ms(client, asyncio.sleep(2))],
        ["a{200000}", await _worst_gap_ms(client, _note(waits, client, "a{200000}", _LONG_REGEX))],
    ]
    print_table(["Beside a live stream", "Its worst gap, ms"], gaps)
    await _wide_schemas(waits, client)
    print_table(["Request", "Seconds"], waits)


async def _wide_schemas(waits: list[list[object]], client: AsyncClient) -> None:
    """Meanwhile a choice is sent again and again."""
    requests, longest = [], 0.0
    for number in range(4):
        properties = {f"p{number}_{index}": {"type": "string"} for index in range(5000)}
        schema = json.dumps({"type": "object", "properties": properties})
        sampling = Sampling(json_schema=schema, max_tokens=4)
        requests.append(asyncio.create_task(_note(waits, client, "5,000 optional properties", sampling)))
    while (await asyncio.wait(requests, timeout=_LOOK_PERIOD_S))[1]:
        longest = max(longest, await _seconds(client, _YES_OR_NO))
    waits.append(["The slowest choice beside those four", longest])


async def _note(waits: list[list[object]], client: AsyncClient, name: str, sampling: Sampling) -> None:
    started = time.perf_counter()
    try:
        await client.generate(_PROMPT, sampling)
    except RequestError as error:
        name += f", refused ({str(error)[-50:]})"
    waits.append([name, time.perf_counter() - started])


async def _seconds(client: AsyncClient, sampling: Sampling) -> float:
    started = time.perf_counter()
    await client.generate(_PROMPT, sampling)
    return time.perf_counter() - started


async def _worst_gap_ms(client: AsyncClient, disturbance: Awaitable[None]) -> float:
    times, is_live = list[float](), asyncio.Event()

    async def stream() -> None:
        async for _ in client.stream(_PROMPT, replace(_PLAIN, max_tokens=6000, temperature=1, seed=1)):
            times.append(time.perf_counter())
            is_live.set()

    streaming = asyncio.create_task(stream())
    await is_live.wait()
    await disturbance
    times.append(time.perf_counter())
    if not streaming.cancel():
        raise RuntimeError("the live stream ended too soon") from streaming.exception()
    with contextlib.suppress(asyncio.CancelledError):
        await streaming
    return 1000 * max(later - earlier for earlier, later in itertools.pairwise(times))
