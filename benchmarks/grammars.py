"""What slow grammars cost other requests, and what an ordinary one costs its own."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Awaitable
from dataclasses import replace

import uvloop

from benchmarks import servers
from benchmarks.race import print_table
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
_CITIES = Sampling(
    json_schema=json.dumps({"type": "array", "items": _CITY, "minItems": 20}), max_tokens=96, temperature=0
)
_CHOICE_PERIOD_S = 0.5


def run(args: argparse.Namespace) -> None:
    flags = ["--prefill-pods=0", f"--threads={args.threads}", "--draft-tokens=4"]
    with servers.kvrelay("serve", args.model, *flags) as server:
        print(f"Grammars, {args.model}")
        uvloop.run(_measure(server.address, args.rounds))


async def _measure(address: str, rounds: int) -> None:
    async with AsyncClient(address) as client:
        await client.generate(_PROMPT, replace(_PLAIN, max_tokens=1))
        waits: list[list[object]] = []
        for name in ("A choice, as the server's first grammar", "A choice"):
            await _note(waits, client, name, _YES_OR_NO)
        await _ordinary(client, rounds)
        gaps = [
            ["Nothing", await _worst_gap_ms(client, asyncio.sleep(2))],
            ["a{200000}", await _worst_gap_ms(client, _note(waits, client, "a{200000}", _LONG_REGEX))],
            ["Four wide schemas", await _worst_gap_ms(client, _wide_schemas(waits, client))],
        ]
    print_table(["Beside a live stream", "Its worst gap, ms"], gaps)
    print_table(["Request", "Seconds"], waits)


async def _ordinary(client: AsyncClient, rounds: int) -> None:
    rows = []
    for num_streams in (1, 16):
        rates = []
        for _ in range(rounds):
            started = time.perf_counter()
            answers = await asyncio.gather(*(client.generate(_PROMPT, _CITIES) for _ in range(num_streams)))
            rates.append(sum(len(each.token_ids) for each in answers) / (time.perf_counter() - started))
        rows.append([num_streams, statistics.median(rates), answers[0].trace.accepted_tokens])
    print_table(["Streams with a JSON schema", "Tokens/s", "Accepted drafts of one"], rows)


async def _wide_schemas(waits: list[list[object]], client: AsyncClient) -> None:
    """Meanwhile a choice is sent again and again."""
    requests, longest = [], 0.0
    for number in range(4):
        properties = {f"p{number}_{index}": {"type": "string"} for index in range(5000)}
        schema = json.dumps({"type": "object", "properties": properties, "additionalProperties": False})
        sampling = Sampling(json_schema=schema, max_tokens=4)
        requests.append(asyncio.create_task(_note(waits, client, "5,000 optional properties", sampling)))
    while (await asyncio.wait(requests, timeout=_CHOICE_PERIOD_S))[1]:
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
