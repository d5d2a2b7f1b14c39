"""A list of many prompts, through real pods."""

import asyncio

import pytest

from kvrelay import Sampling
from support.cluster import until

LIST = {
    "prompt": [[number % 200, number // 200] for number in range(300)],
    "max_tokens": 3,
    "ignore_eos": True,
}


@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]], ids=["colocated", "split"])
async def test_a_list_takes_a_few_chunk_decisions_a_prompt_and_lets_a_later_request_pass(cluster, roles):
    pods = [await cluster.pod(role, kv_cache_tokens=256) for role in roles]
    router, finished = await cluster.router(*pods, local_prefill_tokens=0), []
    gate = pods[-1].hold_at(1)
    burst = asyncio.create_task(router.post("/v1/completions", **LIST))
    await until(lambda: len(pods[-1].pod._listeners) == 300)
    other = asyncio.create_task(router.client.generate([7, 7, 7], Sampling(max_tokens=3, ignore_eos=True)))
    await until(lambda: len(pods[-1].pod._listeners) == 301)
    pods[-1].before_step = lambda plan: finished.extend(
        len(span.sequence.job.prompt) for span in plan.spans if span.sequence.num_generated == 2
    )
    gate.set()
    status, reply = await burst
    assert (status, len(reply["choices"]), len((await other).token_ids)) == (200, 300, 3)
    assert finished.index(3) < 100
    # One as a prompt starts, and at most one each as its stream begins and ends. A late report may add one.
    assert (await router.metrics())("kvrelay_router_chunk_decisions_total") <= 4 * 301
    await cluster.idle()
