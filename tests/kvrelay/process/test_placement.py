"""The default, placement by cost, which the other tests' servers pin."""

import asyncio
import re

from kvrelay import Client, Sampling
from support.checkpoints import random_prompt
from support.cluster import until
from support.metrics import Metrics
from support.processes import DIRECT

ONE_TOKEN = Sampling(max_tokens=1)


def test_serve_places_by_cost_says_why_and_says_how_many_pods_it_needs(processes, tiny):
    server = processes.start(
        "serve", tiny, "--ttft-target-ms=60000", env={"KVRELAY_LOCAL_PREFILL_TOKENS": ""}
    )
    with Client(server.address()) as client:
        cold, warm = (client.generate(random_prompt(961), ONE_TOKEN).trace for _ in range(2))
    assert re.search(r"expected in [1-9]\d* ms if local, [1-9]\d* ms if remote", cold.placement_reason)
    assert (warm.placement, warm.placement_reason) == ("local", "the decode pod has the whole prompt")
    with DIRECT.open(server.url() + "/metrics") as reply:
        metrics = Metrics(reply.read().decode())
    assert [metrics("kvrelay_router_desired_pods", role=role) for role in ("prefill", "decode")] == [1, 1]


async def test_a_prompt_that_would_stall_a_stream_goes_to_the_prefill_pod_in_full_chunks(cluster):
    prefill, decode, router = await cluster.pair(local_prefill_tokens=None, itl_target_ms=1e-6)
    gate = decode.hold_at(2)
    live = asyncio.create_task(router.client.generate([1], Sampling(max_tokens=99, ignore_eos=True)))
    await until(lambda: decode.is_held and router.view(decode).streaming)
    request = asyncio.create_task(router.client.generate(random_prompt(900), ONE_TOKEN))
    await until(lambda: len(router.view(decode).assignments) == 2)
    gate.set()
    trace = (await request).trace
    assert (trace.placement, trace.prefill_pod) == ("remote", prefill.address)
    assert trace.placement_reason.startswith("it would stall")
    assert trace.chunks[0] >= 512
    await live
    traffic = [pod.pod.load_with_counters(with_traffic=True).traffic for pod in (prefill, decode)]
    assert (traffic[0].prompt_tokens, sorted(traffic[1].stream_tokens)) == ((899,), [1, 99])
