"""Routing, chunk policy and the HTTP routes, with real pods."""

import asyncio
import collections
from types import SimpleNamespace

import pytest

from kvrelay import RequestError, Sampling
from support.checkpoints import make_tiny, random_prompt
from support.cluster import until

SHORT = Sampling(max_tokens=4, temperature=0, ignore_eos=True)


async def live_stream(router):
    stream = router.client.stream([5], Sampling(ignore_eos=True))
    await anext(stream)
    return stream


def chunk_sizes(pod):
    return [sequence.policy.current.size for sequence in pod.scheduler._running]


@pytest.mark.parametrize("local_prefill_tokens", [64, 9999], ids=["remote", "local"])
@pytest.mark.parametrize(
    ("to_compute", "live", "chunks"), [(1537, True, [512] * 3 + [1]), (3000, False, [2048, 952])]
)
async def test_chunks_under_a_steady_load(cluster, local_prefill_tokens, to_compute, live, chunks):
    prefill, decode, router = await cluster.pair(
        kv_cache_tokens=32768, local_prefill_tokens=local_prefill_tokens
    )
    stream = await live_stream(router) if live else None
    answer = await router.client.generate(random_prompt(to_compute + 1), SHORT)
    assert list(answer.trace.chunks) == prefill.forwards + decode.forwards == chunks
    if stream:
        await stream.aclose()


async def test_chunks_grow_when_the_decode_load_ends_after_the_first(cluster):
    prefill, _, router = await cluster.pair(kv_cache_tokens=32768)
    stream = await live_stream(router)
    prefill.allow(0)
    request = asyncio.create_task(router.client.generate(random_prompt(5001), SHORT))
    await until(lambda: prefill.is_held)
    await stream.aclose()
    await until(lambda: chunk_sizes(prefill) == [2048])
    prefill.allow(None)
    assert list((await request).trace.chunks) == prefill.forwards == [512, 2048, 2048, 392]


async def test_chunks_shrink_when_another_routers_stream_goes_live(cluster):
    prefill, decode, router = await cluster.pair(kv_cache_tokens=32768)
    prefill.allow(0)
    request = asyncio.create_task(router.client.generate(random_prompt(3001), SHORT))
    await until(lambda: prefill.is_held)
    stream = await live_stream(await cluster.router(decode))
    await until(lambda: chunk_sizes(prefill) == [512])
    prefill.allow(None)
    assert (await request).trace.chunks == (2048, 512, 440)
    await stream.aclose()


async def test_a_request_that_has_just_finished_is_no_contention(cluster):
    _, _, router = await cluster.pair()
    for seed in range(10):
        assert (await router.client.generate(random_prompt(600, seed), SHORT)).trace.chunks == (599,)


async def test_an_itl_target_shrinks_chunks_only_beside_a_live_stream(cluster):
    router = await cluster.router(await cluster.pod("decode", kv_cache_tokens=32768), itl_target_ms=1e-6)
    assert (await router.client.generate(random_prompt(41), SHORT)).trace.chunks == (40,)
    stream = await live_stream(router)
    assert (await router.client.generate(random_prompt(41, 1), SHORT)).trace.chunks == (16, 16, 8)
    await stream.aclose()


async def test_requests_follow_their_prefixes_to_both_kinds_of_pod(cluster):
    pods = [await cluster.pod(role) for role in ("prefill", "decode", "prefill", "decode")]
    router, prompt = await cluster.router(*pods), random_prompt(400)
    await (await cluster.router(*pods[2:])).client.generate(prompt, SHORT)
    await cluster.idle()
    await until(lambda: all(router.view(pod).load == pod.pod.load for pod in pods))
    answer = await router.client.generate(prompt + random_prompt(100, 1), SHORT)
    assert (answer.trace.prefill_pod, answer.trace.decode_pod) == (pods[2].address, pods[3].address)
    assert answer.usage.cached_tokens == 400


async def test_a_burst_spreads_over_the_pods(cluster):
    pods = [await cluster.pod(role) for role in ("prefill", "prefill", "decode", "decode")]
    router = await cluster.router(*pods)
    for pod in pods[:2]:
        pod.allow(0)
    requests = asyncio.gather(
        *(router.client.generate(random_prompt(100, seed), SHORT) for seed in range(12))
    )
    await until(lambda: sum(len(router.view(pod).assignments) for pod in pods) == 24)
    for pod in pods[:2]:
        pod.allow(None)
    used = collections.Counter(
        pod for a in await requests for pod in (a.trace.prefill_pod, a.trace.decode_pod)
    )
    assert used == {pod.address: 6 for pod in pods}
    await cluster.idle()


async def test_a_missed_report_brings_a_new_snapshot(cluster):
    decode = await cluster.pod("decode")
    router = await cluster.router(decode)
    router.view(decode).cached.add(b"stale")
    router.view(decode).report_number -= 1
    await router.client.generate(random_prompt(40), SHORT)
    await until(lambda: router.view(decode).cached == decode.pod._cached)
    assert len(router.view(decode).cached) == 2


async def test_a_router_that_starts_first_is_alive_and_then_ready(cluster):
    gone = await cluster.pod("decode")
    await gone.stop()
    router = await cluster.router(gone)
    assert [(await router.get(path))[0] for path in ("/healthz", "/readyz", "/health")] == [200, 503, 503]
    (pod,) = (await router.get("/status"))[1]["pods"]
    assert (pod["ready"], pod["error"][:11]) == (False, "unreachable")
    with pytest.raises(RequestError, match=f"no decode pod is ready; {gone.address}: unreachable"):
        await router.client.generate([5], SHORT)

    await cluster.pod("decode", port=gone.port)
    await until(lambda: router.router.ready)
    assert [(await router.get(path))[0] for path in ("/healthz", "/readyz", "/health")] == [200, 200, 200]


async def test_status_counts_requests_and_pages(cluster):
    prefill, decode, router = await cluster.pair(kv_cache_tokens=320)
    prefill.allow(0)
    requests = asyncio.gather(*(router.client.generate(random_prompt(200, seed), SHORT) for seed in range(2)))
    await until(lambda: prefill.is_held and decode.pod.load.waiting)
    status = (await router.get("/status"))[1]["pods"][1]
    assert (status["role"], status["address"], status["ready"]) == ("decode", decode.address, True)
    assert (status["running"], status["waiting"], status["routed"]) == (1, 1, 2)
    assert status["pages"] == {"total": 20, "free": 7, "cached": 0, "held": 13}

    prefill.allow(None)
    await requests
    for status in (await router.get("/status"))[1]["pods"]:
        assert (status["running"], status["waiting"], status["routed"]) == (0, 0, 0)
        assert status["pages"] == {"total": 20, "free": 1, "cached": 19, "held": 0}


@pytest.mark.parametrize(
    "fault", ["dtype", "quantization", "page size", "weights", "config.json", "given as --prefill"]
)
async def test_a_mismatched_pod_gets_one_message_and_no_requests(cluster, caplog, tmp_path, fault):
    settings = {
        "dtype": {"dtype": "float32"},
        "page size": {"page_size": 8},
        "quantization": {"quantize": "int8"},
    }.get(fault, {})
    if fault in ("weights", "config.json"):
        change = {"seed": 1} if fault == "weights" else {"rms_norm_eps": 0.1}
        settings = {"folder": make_tiny(tmp_path, dtype="bfloat16", **change)}
    odd = await cluster.pod("decode" if "given" in fault else "prefill", **settings)
    router = await cluster.router(
        SimpleNamespace(role="prefill", address=odd.address), await cluster.pod("decode")
    )
    assert (await router.client.generate(random_prompt(200), SHORT)).trace.placement == "local"
    (message,) = (record.message for record in caplog.records if record.levelname == "ERROR")
    assert odd.address in message
    assert fault in message
    status = (await router.get("/status"))[1]["pods"][0]
    assert not status["ready"]
    assert fault in status["error"]
