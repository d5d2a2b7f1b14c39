import asyncio
import itertools
import json
import math
import statistics
import time
from dataclasses import replace

import pytest
import tokenizers
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.bench.prompts import Prompts
from kvrelay.bench.targets import Record, over_grpc, over_http
from kvrelay.bench.workloads import WORKLOADS, Driver, Workload
from kvrelay_core import http


@pytest.fixture(scope="module")
def english(smollm2):
    return Prompts(str(smollm2), 0), tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


@settings(max_examples=30)
@given(st.integers(1, 3000), st.integers())
def test_a_prompt_has_its_length_in_tokens_and_a_first_page_of_its_own(english, length, seed):
    prompts, tokenizer = english
    prompts.random.seed(seed)
    first, second = (tokenizer.encode(prompts.make(length)).ids for _ in range(2))
    assert len(first) == len(second) == length
    assert length < 16 or first[:16] != second[:16]


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_every_workload_sends_what_it_says_and_leaves_nothing_running(cluster, api):
    _, _, router = await cluster.pair(kv_cache_tokens=32768 * 2)
    async with (
        over_http(router.addresses.http) if api == "http" else over_grpc(router.addresses.grpc) as target
    ):
        driver = Driver(target, Prompts(await target.model(), 0))
        for workload in (each for each in WORKLOADS.values() if each.name != "chats"):
            rate, output_tokens = (
                1000 * (workload.name == "poisson"),
                30000 if workload.name == "stall" else 5,
            )
            result = await driver.run(replace(workload, rate=rate or None, output_tokens=output_tokens))
            assert (result.failed, result.prompt_tokens) == (0, workload.num_awaited * workload.prompt_tokens)
            assert workload.name == "stall" or result.output_tokens == 5 * workload.requests
            await cluster.idle()
    assert (await router.metrics())("kvrelay_router_cached_tokens_total") == 7 * 1536


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_chats_return_with_their_answers_and_only_the_returns_count(cluster, api):
    router = await cluster.router(await cluster.pod("decode", kv_cache_tokens=512, host_cache_mib=4))
    async with (
        over_http(router.addresses.http) if api == "http" else over_grpc(router.addresses.grpc) as target
    ):
        result = await Driver(target, Prompts(await target.model(), 0)).run(Workload("chats", 4, 256, 8))
    assert (result.requests, result.failed, result.output_tokens) == (8, 0, 64)
    assert result.prompt_tokens > 4 * (2 * 256 + 3 * 33)
    assert (await router.metrics())("kvrelay_pod_tier_hit_tokens_total") >= 8 * 240


class Recording:
    """A server that answers nothing until it has every request."""

    def __init__(self, count):
        self.prompts, self._all_in = [], asyncio.Barrier(count)

    async def complete(self, prompt, max_tokens, record):
        self.prompts.append(prompt)
        await self._all_in.wait()
        record.arrivals.append(time.perf_counter())


async def test_poisson_arrivals_keep_their_times_and_do_not_wait_for_answers(english, monkeypatch):
    workload = Workload("poisson", 20, 8, 1, rate=2000)
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(time, "perf_counter", lambda: 0)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    result = await Driver(Recording(20), english[0]).run(workload)
    assert waits == workload.send_times()[1:]
    assert (result.requests, result.failed, result.title) == (20, 0, "poisson 2000/s")


def test_poisson_gaps_are_exponential_at_exactly_the_rate():
    gaps = [b - a for a, b in itertools.pairwise(Workload("poisson", 5000, 8, 1, rate=4).send_times())]
    assert statistics.fmean(gaps) == pytest.approx(1 / 4)
    assert statistics.median(gaps) == pytest.approx(math.log(2) / 4, rel=0.05)


async def test_shared_prompts_have_1536_tokens_in_common(english):
    target = Recording(8)
    await Driver(target, english[0]).run(WORKLOADS["shared"])
    token_ids = [english[1].encode(prompt).ids for prompt in target.prompts]
    assert len({tuple(ids[:1536]) for ids in token_ids}) == 1
    assert len({tuple(ids[:1552]) for ids in token_ids}) == 8


async def test_live_streams_that_end_too_soon_fail_the_stall_workload(english):
    result = await Driver(Recording(1), english[0]).run(WORKLOADS["stall"])
    assert (result.failed, result.first_error[-15:]) == (4, "--output-tokens")


USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
TOKEN, END = {"choices": [{"text": "a"}]}, {"choices": [{"text": "", "finish_reason": "length"}]}


@pytest.mark.parametrize(
    ("events", "error"),
    [
        ([TOKEN, TOKEN, END, USAGE], None),
        ([TOKEN, {"choices": [{"text": "b", "finish_reason": "length"}], "usage": USAGE["usage"]}], None),
        ([TOKEN, END, USAGE], None),
        ([TOKEN, END], "no usage"),
        ([TOKEN, END, {"usage": {"prompt_tokens": 7, "completion_tokens": None}}], "lacks a token count"),
        ([TOKEN], "no finish reason"),
        ([TOKEN, {"error": {"message": "overloaded"}}], "overloaded"),
        ([[1]], "AttributeError"),
    ],
)
async def test_other_servers_streams_are_counted_or_called_failures(events, error):
    async def complete(request):
        body = await request.json()
        assert (request.headers["Authorization"], body["top_k"], "ignore_eos" in body) == (
            "Bearer key",
            1,
            False,
        )
        return web.Response(
            text=": ping\r\n\r\n" + "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in events)
        )

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete)])
    async with (
        http.listen(app, "127.0.0.1", 0) as address,
        over_http(f"http://{address}/v1/", "m", "key", {"top_k": 1, "ignore_eos": None}) as target,
    ):
        await target.complete("A", 2, record := Record())
    if error:
        assert error in record.error
    else:
        assert (record.error, len(record.arrivals), record.prompt_tokens, record.output_tokens) == (
            None,
            2,
            7,
            2,
        )
