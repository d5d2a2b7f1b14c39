import asyncio

from prometheus_client import Histogram

from kvrelay import Sampling
from router_service.request.monitor import RECENT_SECONDS, Latency
from support.checkpoints import random_prompt
from support.cluster import until

GATEWAY_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


async def test_metrics_add_up_to_what_the_answers_say(cluster):
    prefill, decode, router = await cluster.pair()
    sampling = Sampling(max_tokens=30, ignore_eos=True, logit_bias={70: 100})
    answers = [await router.client.generate(random_prompt(200), sampling) for _ in range(2)]
    await cluster.idle()
    metrics = await router.metrics()
    num_bytes = 199 * decode.pod.context.pools[0].shape.slot_bytes
    assert metrics("kvrelay_router_requests_total", api="grpc", outcome="finished") == 2
    assert metrics("kvrelay_router_time_to_first_token_seconds_count") == 2
    assert metrics("kvrelay_router_token_gap_seconds_count") == 58
    assert [
        metrics(f"kvrelay_router_{name}_tokens_total") for name in ("prompt", "cached", "completion")
    ] == [400, 192, 60]
    assert [metrics("kvrelay_router_placements_total", placement=name) for name in ("local", "remote")] == [
        1,
        1,
    ]
    assert metrics("kvrelay_router_chunk_decisions_total", size="2048") == 2
    assert metrics("kvrelay_pod_transfer_sent_bytes_total", address=prefill.address) == num_bytes
    assert metrics("kvrelay_pod_transfer_received_bytes_total", address=decode.address) == num_bytes
    assert (
        metrics("kvrelay_pod_transfer_receive_seconds_total")
        > 0
        < metrics("kvrelay_pod_transfer_send_seconds_total")
    )
    assert (metrics("kvrelay_pod_transfers_total"), metrics("kvrelay_pod_transfer_failures_total")) == (1, 0)
    assert metrics("kvrelay_pod_prefix_hit_tokens_total", role="decode") == 192
    assert metrics("kvrelay_pod_prefill_tokens_total") == sum(sum(answer.trace.chunks) for answer in answers)
    assert (
        metrics("kvrelay_pod_accepted_tokens_total")
        == sum(answer.trace.accepted_tokens for answer in answers)
        > 0
    )
    assert metrics("kvrelay_pod_pages", role="decode") == 256
    assert [metrics(name) for name in GATEWAY_GAUGES] == [0, 0, 0]

    await prefill.stop()
    metrics = await router.metrics()
    assert [metrics("kvrelay_router_pod_ready", role=role) for role in ("prefill", "decode")] == [0, 1]


async def test_the_gateway_gauges_show_a_full_pool_and_its_queue(cluster):
    prefill, decode, router = await cluster.pair(kv_cache_tokens=256)
    prefill.allow(0)
    asking = asyncio.gather(
        *(router.client.generate(random_prompt(190, seed), Sampling(max_tokens=1)) for seed in range(3))
    )
    await until(lambda: decode.pod.load.waiting == 2)
    metrics = await router.metrics()
    assert [metrics(name, model_name=str(cluster.folder)) for name in GATEWAY_GAUGES] == [1, 2, 0.75]
    prefill.allow(None)
    await asking


async def test_the_chunk_size_in_force_follows_live_streams(cluster):
    _, _, router = await cluster.pair(kv_cache_tokens=32768)

    async def sizes():
        return [pod["chunk_size"] for pod in (await router.get("/status"))[1]["pods"]]

    assert await sizes() == [None, 2048]
    stream = router.client.stream("A", Sampling(ignore_eos=True))
    await anext(stream)
    assert (await sizes(), (await router.metrics())("kvrelay_router_chunk_size")) == ([None, 512], 512)
    await stream.aclose()
    await cluster.idle()
    assert await sizes() == [None, 2048]


async def test_a_hybrid_pod_reports_its_lane_through_the_router(cluster, hybrid):
    router = await cluster.router(await cluster.pod("decode", folder=hybrid), folder=hybrid)
    await router.client.generate(random_prompt(20), Sampling(max_tokens=2))
    await cluster.idle()
    metrics, (_, status) = await router.metrics(), await router.get("/status")
    assert metrics("kvrelay_pod_lane_rows_total") == status["pods"][0]["lane"]["rows"] > 0
    assert metrics("kvrelay_pod_lane_hash_seconds_total") == status["pods"][0]["lane"]["hash_ns"] / 1e9


def test_recent_latency_keeps_the_median_and_worst_of_each_second():
    latency = Latency(Histogram("test", "", registry=None))
    for now, seconds in [(10.1, 1), (10.5, 9), (10.9, 2), (12.0, 4)]:
        latency.observe(now, seconds)
    assert latency.recent(13.5) == [(3, 2, 9), (1, 4, 4)]
    assert latency.recent(10.5 + RECENT_SECONDS) == [(RECENT_SECONDS - 2, 4, 4)]
