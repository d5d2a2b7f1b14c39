"""Requests whose pods die, stall or drain under them."""

import asyncio
import contextlib
from dataclasses import replace

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.relay import Relay
from kvrelay import AsyncClient, RequestError, Sampling
from kvrelay_core import rpc
from pod_engine.execution.engine_thread import StallLimits
from router_service.request.retries import MAX_LOSSES_IN_A_ROW
from support.checkpoints import make_tiny, random_prompt
from support.cluster import until
from support.frames import flip_a_bit

PROMPT = random_prompt(150)
PLAIN = Sampling(max_tokens=40, seed=3, logprobs=2, ignore_eos=True)
SAMPLINGS = {
    "penalties": replace(
        PLAIN, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=0.4
    ),
    "stops": replace(PLAIN, n=6, stop=["e", "t"], min_tokens=5, prompt_logprobs=1),
    "grammar": replace(PLAIN, regex="([a-f]{2}-[0-9],){30}", ignore_eos=False, n=2),
    "drafts": replace(PLAIN, temperature=0, logit_bias={5: 50.0, 6: 50.0}),
}


async def start_on(pod, router, sampling=PLAIN, prompt=PROMPT, num_generated=12):
    """The request's task, once `pod` holds it in mid-answer."""
    pod.hold_at(num_generated)
    request = asyncio.create_task(router.client.generate(prompt, sampling))
    await until(lambda: pod.is_held or request.done())
    assert pod.is_held
    return request


async def health(pod, service):
    async with rpc.Dialer().open(pod.address) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.parametrize("model", ["tiny", "hybrid"])
@pytest.mark.usefixtures("transport")
async def test_a_stream_outlives_two_decode_pods_with_its_bits_and_its_usage(cluster, request, model, name):
    cluster.folder = request.getfixturevalue(model)
    pods = [await cluster.pod(role) for role in ("decode", "decode", "decode", "prefill")]
    router = await cluster.router(*pods)
    pods[1].hold_at(11)
    asking = await start_on(pods[0], router, SAMPLINGS[name], num_generated=6)
    await pods[0].stop()
    await until(lambda: pods[1].is_held)
    await pods[1].stop()
    answer = await asking
    assert (answer.trace.migrations, answer.trace.decode_pod) == (2, pods[2].address)
    assert answer.usage == (await cluster.undisturbed(PROMPT, SAMPLINGS[name])).usage
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLINGS[name])


@pytest.mark.usefixtures("transport")
async def test_a_long_answer_so_far_is_computed_again_on_a_prefill_pod(cluster):
    first, second, prefill = [
        await cluster.pod(role, draft_tokens=0) for role in ("decode", "decode", "prefill")
    ]
    router = await cluster.router(first, second, prefill)
    asking = await start_on(first, router, replace(PLAIN, max_tokens=120), [5], num_generated=100)
    await first.stop()
    assert (await asking).usage.cached_tokens == 0
    assert (second.forwards, sum(prefill.forwards) > 64) == ([], True)


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
@pytest.mark.usefixtures("transport")
async def test_a_pod_lost_in_mid_prompt_repeats_no_score_and_makes_no_cache_hit(cluster, prompt_logprobs):
    prefill, first, second = [await cluster.pod(role) for role in ("prefill", "decode", "decode")]
    router = await cluster.router(prefill, first, second, chunk_size=32)
    sampling = replace(PLAIN, prompt_logprobs=prompt_logprobs)
    prefill.allow(2)
    asking = asyncio.create_task(router.client.generate(PROMPT, sampling))
    await until(lambda: prefill.is_held and prefill.pod.meters.totals["transfer_sent_bytes"])
    await first.stop()
    prefill.allow(None)
    answer = await asking
    assert (answer.trace.migrations, answer.usage.cached_tokens) == (1, 0)
    await cluster.assert_undisturbed(answer, PROMPT, sampling)


async def test_old_and_new_requests_wait_for_the_only_decode_pod_to_come_back(cluster):
    _, decode, router = await cluster.pair()
    old = await start_on(decode, router)
    await decode.stop()
    await until(lambda: not router.router.ready)
    new = asyncio.create_task(router.client.generate(PROMPT, PLAIN))
    await until(lambda: router.router.admission.num_requests == 2)
    await cluster.pod("decode", port=decode.port)
    for answer in (await old, await new):
        await cluster.assert_undisturbed(answer, PROMPT, PLAIN)


async def test_a_stream_is_never_resumed_on_other_weights(cluster, tmp_path):
    old = await cluster.pod("decode")
    router = await cluster.router(old, failover_seconds=0.2)
    asking = await start_on(old, router)
    new = await cluster.pod("decode", folder=make_tiny(tmp_path, dtype="bfloat16", seed=1))
    view = router.router.fleet.add("decode", new.address)
    await until(lambda: "weights" in str(view.problem))
    draining = asyncio.create_task(old.pod.drain())
    await until(lambda: view.ready)
    assert (await router.client.generate([5], PLAIN)).trace.decode_pod == new.address
    await old.stop()
    with pytest.raises(RequestError, match="no ready decode pod has the weights"):
        await asking
    draining.cancel()


async def test_a_draining_pod_is_unready_but_alive_and_finishes_its_streams(cluster):
    first, second = await cluster.pod("decode"), await cluster.pod("decode")
    router = await cluster.router(first, second)
    asking = await start_on(first, router)
    draining = asyncio.create_task(first.pod.drain())
    await until(lambda: router.view(first).problem == "draining")
    assert [await health(first, ""), await health(first, "liveness")] == ["NOT_SERVING", "SERVING"]
    assert (await router.client.generate(PROMPT, PLAIN)).trace.decode_pod == second.address
    assert not draining.done()
    first._gate.set()
    await draining
    assert ((await asking).trace.decode_pod, (await asking).trace.migrations) == (first.address, 0)


async def test_a_draining_router_refuses_new_requests_and_finishes_its_streams(cluster):
    _, decode, router = await cluster.pair()
    asking = await start_on(decode, router)
    draining = asyncio.create_task(router.router.drain())
    await until(lambda: not router.router.ready)
    assert [await router.get("/readyz"), (await router.get("/healthz"))[0]] == [
        (503, {"status": "draining"}),
        200,
    ]
    assert (await router.post("/v1/completions", prompt="a"))[0] == 503
    async with AsyncClient(router.addresses.grpc) as newcomer:
        with pytest.raises(RequestError) as caught:
            await newcomer.generate([5], PLAIN)
    assert (caught.value.code, draining.done()) == (grpc.StatusCode.UNAVAILABLE, False)
    decode._gate.set()
    await draining
    await cluster.assert_undisturbed(await asking, PROMPT, PLAIN)


async def test_clients_that_keep_their_connections_move_from_a_draining_router_to_the_next(cluster):
    held, free = await cluster.pod("decode"), await cluster.pod("decode")
    old, new = await cluster.router(held), await cluster.router(free)

    def port(router, api):
        return int(getattr(router.addresses, api).rpartition(":")[2])

    # Like a Service, these steer only new connections.
    relays = {
        api: await cluster.enter_async_context(Relay(port(old, api)).listening()) for api in ("grpc", "http")
    }
    client = await cluster.enter_async_context(AsyncClient(relays["grpc"].address))
    session = await cluster.enter_async_context(aiohttp.ClientSession(f"http://{relays['http'].address}"))

    async def pods_that_answer():
        async with session.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}) as reply:
            over_http = (await reply.json())["kvrelay"]["decode_pod"]
        return over_http, (await client.generate([5], Sampling(max_tokens=1))).trace.decode_pod

    assert await pods_that_answer() == (held.address, held.address)
    stream = client.stream([5], Sampling(max_tokens=2000, ignore_eos=True))
    await anext(stream)
    with old.router.admission.hold(is_straggler=False):
        for api, relay in relays.items():
            relay.target_port = port(new, api)
        draining = asyncio.create_task(old.router.drain())
        answers = [await pods_that_answer() for _ in range(5)]
    assert (answers[0][0], answers[-1]) == (held.address, (free.address, free.address))
    assert len([delta async for delta in stream]) == 1999
    await draining


async def test_a_stalled_engine_ends_its_pod_and_a_long_step_does_not(cluster, caplog):
    first, second = await cluster.pod("decode"), await cluster.pod("decode")
    router = await cluster.router(first, second)
    looks, thread = [], first.pod.thread
    progress, first.may_crash = thread._progress, True
    thread._progress = lambda: looks.append(1) or progress()

    def compute_for_many_looks(plan):
        thread.stall_limits = StallLimits(looks=20, period_s=0.01)
        while len(looks) < 60:
            pass

    first.before_step = compute_for_many_looks
    assert (await router.client.generate(PROMPT, PLAIN)).trace.migrations == 0

    asking = await start_on(first, router)
    answer = await asking
    assert (answer.trace.migrations, answer.trace.decode_pod) == (1, second.address)
    await until(lambda: first.stopped)
    assert "the engine has stalled" in str(first._task.exception().exceptions[0])
    await cluster.assert_undisturbed(answer, PROMPT, PLAIN)


async def test_a_request_that_kills_pods_is_given_up_and_its_neighbours_are_not(cluster):
    poison, deaths = random_prompt(9, 99), []

    async def fragile_pod(port=0):
        def crash(plan):
            if any(span.sequence.job.prompt == poison for span in plan.spans):
                raise RuntimeError("poisoned")

        pod = await cluster.pod("decode", port=port, kv_cache_tokens=16384)
        pod.before_step, pod.may_crash = crash, True
        return pod

    async def keep_restarting(pod):
        while True:
            await asyncio.wait([pod._task])
            deaths.append(pod)
            pod = await fragile_pod(pod.port)

    pod, long = await fragile_pod(), replace(PLAIN, max_tokens=1500, logprobs=None)
    router, restarts = await cluster.router(pod), asyncio.create_task(keep_restarting(pod))
    neighbours = asyncio.gather(*(router.client.generate(random_prompt(9, seed), long) for seed in range(3)))
    await until(lambda: len(pod.pod.load.decoding_ids) == 3)
    with pytest.raises(RequestError, match="gave up on a request that was on 4 pods") as caught:
        await router.client.generate(poison, PLAIN)
    answers = await neighbours
    assert (caught.value.code, len(deaths)) == (grpc.StatusCode.INTERNAL, MAX_LOSSES_IN_A_ROW)
    assert all(answer.trace.migrations for answer in answers)
    await cluster.assert_undisturbed(answers[0], random_prompt(9, 0), long)
    restarts.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await restarts


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
@pytest.mark.parametrize("fault", ["dies", "flips a bit"])
@pytest.mark.usefixtures("transport")
async def test_a_second_prefill_pod_goes_on_from_the_last_whole_frame(cluster, request, caplog, model, fault):
    cluster.folder = request.getfixturevalue(model)
    first, second, decode = [await cluster.pod(role) for role in ("prefill", "prefill", "decode")]
    router, sampling, sent = (
        await cluster.router(first, second, decode, chunk_size=32),
        replace(PLAIN, prompt_logprobs=1),
        [],
    )

    async def fail(frame):
        if frame.start == 64 and fault == "dies":
            first._task.cancel()
            await asyncio.Future()
        if frame.start == 64 and not frame.logprobs:
            flip_a_bit(frame, first.pod)
        return [frame]

    async def note(frame):
        sent.extend([(frame.start, bool(frame.logprobs))] * (not frame.group))
        return [frame]

    first.tamper, first.reseals, second.tamper = fail, False, note
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, answer.trace.prefill_pod) == ("remote", second.address)
    assert (answer.trace.transferred_tokens, decode.forwards) == (149, [])
    if fault != "dies":  # a dying pod may take its last frames along
        assert (min(sent), min(start for start, has_scores in sent if has_scores)) == ((64, False), 96)
    assert ("checksum differs" in caplog.text) == (fault != "dies")
    await cluster.assert_undisturbed(answer, PROMPT, sampling)
    await cluster.assert_undisturbed(
        await router.client.generate(PROMPT, PLAIN), PROMPT, PLAIN
    )  # from its cache


async def test_a_short_outage_does_not_hand_the_deployment_to_other_weights(cluster, tmp_path):
    good = await cluster.pod("decode")
    router = await cluster.router(good)
    odd = await cluster.pod("decode", folder=make_tiny(tmp_path, dtype="bfloat16", seed=1))
    view = router.router.fleet.add("decode", odd.address)
    await until(lambda: view.info)
    asking = await start_on(good, router)
    await good.stop()
    await until(lambda: not router.view(good).info)
    assert not view.ready
    back = await cluster.pod("decode", port=good.port)
    await cluster.assert_undisturbed(await asking, PROMPT, PLAIN)

    router.router.fleet._patience_s = 0
    await back.stop()
    await until(lambda: view.ready)


async def test_an_unexpected_error_in_a_transfer_fails_its_request_and_frees_its_pages(cluster, caplog):
    _, decode, router = await cluster.pair(transfer="grpc")
    decode.pod.context.pools[0].write = None
    decode.cache.paged[0].allocator.__dict__.pop("free")
    with pytest.raises(RequestError, match="unexpected TypeError"):
        await router.client.generate(PROMPT, PLAIN)
    await cluster.idle()
    caplog.clear()


async def test_a_prompt_that_is_only_scored_outlives_its_decode_pod(cluster):
    first, second = await cluster.pod("decode"), await cluster.pod("decode")
    router = await cluster.router(first, second, chunk_size=32)
    sampling = Sampling(max_tokens=0, prompt_logprobs=1)
    first.allow(2)
    asking = asyncio.create_task(router.client.generate(PROMPT, sampling))
    await until(lambda: first.is_held)
    await first.stop()
    assert (await asking).trace.migrations == 1
    await cluster.assert_undisturbed(await asking, PROMPT, sampling)
