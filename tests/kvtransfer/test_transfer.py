"""Pages on their way between two real pods, and what can go wrong there. Every transport must pass."""

import asyncio
import contextlib
import itertools
import math
from dataclasses import replace

import pytest

from kvrelay import Sampling
from kvrelay_core import rpc
from kvtransfer.messages import LeaseStart
from kvtransfer.receiver import Channels, Transfer
from kvtransfer.transport import TransferError
from pod_engine.cache.group import Region
from pod_engine.scheduler.plan import Reserved
from support.checkpoints import make_tiny, random_prompt
from support.cluster import until
from support.frames import resize

pytestmark = pytest.mark.usefixtures("transport")

PROMPT = random_prompt(300)
SAMPLING = Sampling(max_tokens=24, temperature=1, seed=5, logprobs=3, ignore_eos=True)


async def assert_undisturbed(cluster, answer, prompt=PROMPT, sampling=SAMPLING):
    await cluster.assert_undisturbed(answer, prompt, sampling)


@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": 1, "token_index_mode": "token", "chunk_size": 0},
        {"page_size": 3, "token_index_mode": "device", "chunk_size": 7},
        {"page_size": 16, "threads": 2},
        {"page_size": 64, "chunk_size": 50},
    ],
    ids=str,
)
async def test_remote_placement_gives_the_bits_of_local(cluster, transport, settings):
    if transport == "nixl":
        settings = settings | {"page_size": math.lcm(settings["page_size"], 16)}
    prefill, decode, router = await cluster.pair(**settings)
    sampling = replace(SAMPLING, n=3, prompt_logprobs=2)
    answer = await router.client.generate(PROMPT, sampling)
    trace = answer.trace
    assert (trace.placement, trace.prefill_pod, trace.decode_pod) == (
        "remote",
        prefill.address,
        decode.address,
    )
    assert (list(trace.chunks), decode.forwards) == (prefill.forwards, [])
    assert (sum(trace.chunks), trace.transferred_tokens, answer.usage.cached_tokens) == (299, 299, 0)
    assert [entry.token_id for entry in answer.prompt_logprobs] == list(PROMPT[1:])
    await assert_undisturbed(cluster, answer, sampling=sampling)


@pytest.mark.parametrize(("on_prefill", "on_decode"), list(itertools.product([0, 128, 288], [0, 96, 288])))
async def test_every_pair_of_cold_partial_and_full_caches(cluster, on_prefill, on_decode):
    prefill, decode, router = await cluster.pair(local_prefill_tokens=0)
    once = Sampling(max_tokens=1)
    if on_prefill:
        other = await cluster.router(prefill, await cluster.pod("decode"), local_prefill_tokens=0)
        await other.client.generate(PROMPT[: on_prefill + 1], once)
    if on_decode:
        await (await cluster.router(decode)).client.generate(PROMPT[: on_decode + 1], once)
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.transferred_tokens) == ("remote", 299 - on_decode)
    assert sum(answer.trace.chunks) == 299 - on_prefill
    assert answer.usage.cached_tokens == max(on_prefill, on_decode)
    await assert_undisturbed(cluster, answer)


async def test_a_prompt_that_the_decode_pod_holds_whole_needs_no_transfer(cluster):
    _, _, router = await cluster.pair(local_prefill_tokens=0)
    first, second = [await router.client.generate(PROMPT[:289], SAMPLING) for _ in range(2)]
    assert (second.trace.placement, second.trace.chunks, second.usage.cached_tokens) == ("local", (), 288)
    assert second.choices == first.choices


async def test_pages_travel_and_serve_a_second_request_while_the_first_is_mid_prefill(cluster):
    prefill, decode, router = await cluster.pair(chunk_size=64)
    sent = []

    async def note(frame):
        sent.append(frame.start)
        return [frame]

    prefill.tamper, prompt = note, random_prompt(3000)
    prefill.allow(2)
    first = asyncio.create_task(router.client.generate(prompt, SAMPLING))
    await until(lambda: prefill.is_held and sent == [0, 64] and len(router.view(prefill).cached) == 8)
    assert not router.view(decode).cached  # not until they have all arrived

    second = asyncio.create_task(router.client.generate(prompt[:128] + PROMPT[:20], SAMPLING))
    await until(lambda: len(prefill.pod._listeners) == 2)
    prefill.allow(6)
    assert ((await second).usage.cached_tokens, (await second).trace.chunks) == (128, (19,))
    assert not first.done()
    prefill.allow(None)
    await assert_undisturbed(cluster, await first, prompt)
    await assert_undisturbed(cluster, await second, prompt[:128] + PROMPT[:20])


async def test_cancel_mid_transfer_frees_both_pods_and_spares_the_next_owner_of_the_pages(cluster):
    prefill, decode, router = await cluster.pair(chunk_size=64, kv_cache_tokens=336)
    holding, resume = asyncio.Event(), asyncio.Event()

    async def hold_second_frame(frame):
        if frame.start:
            holding.set()
            with contextlib.suppress(asyncio.CancelledError):  # a sender that is slow to notice the cancel
                await resume.wait()
            await resume.wait()
        return [frame]

    prefill.tamper = hold_second_frame
    cancelled = asyncio.create_task(router.client.generate(random_prompt(300, seed=1), SAMPLING))
    await holding.wait()
    cancelled.cancel()
    await until(lambda: decode.pod.load.pages.held == 0)

    decode.allow(2)
    local = await cluster.router(decode, chunk_size=100)
    successor = asyncio.create_task(local.client.generate(PROMPT, SAMPLING))
    await until(lambda: decode.is_held)
    resume.set()
    await until(lambda: prefill.pod.load.pages.held == 0)
    decode.allow(None)
    await assert_undisturbed(cluster, await successor)


@pytest.mark.parametrize("local_prefill_tokens", [0, 999], ids=["remote", "local"])
@pytest.mark.parametrize("forwards", range(4))
async def test_cancel_inside_each_chunk_frees_everything(cluster, forwards, local_prefill_tokens):
    prefill, decode, router = await cluster.pair(chunk_size=80, local_prefill_tokens=local_prefill_tokens)
    worker = decode if local_prefill_tokens else prefill
    worker.allow(forwards)
    request = asyncio.create_task(router.client.generate(PROMPT, SAMPLING))
    await until(lambda: worker.is_held)
    request.cancel()
    await until(lambda: not worker.pod._listeners)
    worker.allow(None)
    await cluster.idle()
    assert len(worker.forwards) == forwards + 1
    await assert_undisturbed(cluster, await router.client.generate(PROMPT, SAMPLING))


async def test_a_live_stream_goes_on_when_a_slow_transfer_holds_the_rest_of_the_pool(cluster, caplog):
    prefill, _, router = await cluster.pair(kv_cache_tokens=3200, chunk_size=64)
    prefill.allow(2)
    live = router.client.stream([5], replace(SAMPLING, max_tokens=2500))
    await anext(live)
    long = asyncio.create_task(router.client.generate(random_prompt(1500), SAMPLING))
    assert len([delta async for delta in live]) == 2499
    assert "live streams need its pages" in caplog.text
    assert (await long).trace.transferred_tokens == 128
    prefill.allow(None)
    await assert_undisturbed(cluster, await long, random_prompt(1500))


async def test_revisions_that_cross_with_the_last_frame_fail_no_transfer(cluster, caplog):
    _, _, router = await cluster.pair()
    for seed in range(60):
        prompts = [random_prompt(100, seed), [5], random_prompt(70, -seed - 1), [6]]
        await asyncio.gather(*(router.client.generate(p, Sampling(max_tokens=1 + seed % 5)) for p in prompts))
    assert "failed" not in caplog.text


def torn(frame, slot_bytes):
    frame.data = frame.data[:-1]
    del frame.offer.blocks[-1:]


def misplaced(frame, slot_bytes):
    frame.start += 16


def too_long(frame, slot_bytes):
    resize(frame, 16, slot_bytes)


def unscored(frame, slot_bytes):
    del frame.logprobs[-1:]


@pytest.mark.parametrize("damage", [torn, misplaced, too_long, unscored, None])
async def test_what_a_transfer_fails_to_bring_is_computed_locally(cluster, caplog, damage):
    prefill, _, router = await cluster.pair(chunk_size=128)

    async def tamper(frame):
        if frame.start < 256 or bool(frame.logprobs) != (damage is unscored):
            return [frame]
        return [damage(frame, prefill.transport.place_bytes[0]) or frame] if damage else []

    prefill.tamper, sampling = tamper, replace(SAMPLING, prompt_logprobs=1)
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, answer.trace.transferred_tokens) == (
        "local",
        299 if damage is unscored else 256,
    )
    assert f"Its transfer from {prefill.address} failed" in caplog.text
    await assert_undisturbed(cluster, answer, sampling=sampling)

    prefill.tamper = None
    assert (await router.client.generate(random_prompt(99, 1), SAMPLING)).trace.placement == "remote"


async def test_a_transfer_that_ends_one_page_short_is_not_decoded_from(cluster):
    prefill, decode, router = await cluster.pair(chunk_size=288)

    async def drop_the_last(frame):
        return [] if frame.start else [frame]

    prefill.tamper = drop_the_last
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.transferred_tokens, decode.forwards) == ("local", 288, [11])
    await assert_undisturbed(cluster, answer)


async def test_a_prompt_that_the_prefill_pod_refuses_is_computed_locally(cluster, caplog):
    prefill, _, router = await cluster.pair()
    prefill.pod.info = replace(prefill.pod.info, max_tokens=100)  # unknown to the router
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.prefill_pod, answer.trace.chunks) == ("local", "", (299,))
    assert "prompt has 300 tokens; the limit is 100" in caplog.text
    await assert_undisturbed(cluster, answer)


async def test_placement_is_remote_again_after_the_prefill_pod_restarts(cluster):
    prefill, _, router = await cluster.pair(chunk_size=64)
    prefill.allow(2)
    request = asyncio.create_task(router.client.generate(PROMPT, SAMPLING))
    await until(lambda: prefill.is_held)

    async def stall(frame):
        await asyncio.Future()

    prefill.tamper = stall
    await prefill.stop()
    assert (await request).trace.placement == "local"
    await assert_undisturbed(cluster, await request)

    await until(lambda: not router.view(prefill).ready)
    await cluster.pod("prefill", port=prefill.port)
    await until(lambda: router.view(prefill).ready)
    assert not router.view(prefill).cached
    assert (await router.client.generate(random_prompt(99, 1), SAMPLING)).trace.placement == "remote"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "float32"}, "dtype bfloat16 against float32"),
        ({"page_size": 8}, "page size 16 against 8"),
        ({"quantization": "int8"}, "quantization none against int8"),
        ({"slot_layout": "1x2"}, "slot layout 2x2x2x12 against 1x2"),
        ({"ngram_table": "FP8"}, "ngram table none against FP8"),
        ({"weights": "other"}, r"weights \w+ against other"),
    ],
)
async def test_the_handshake_names_what_differs(cluster, change, message):
    prefill = await cluster.pod("prefill")
    start = LeaseStart(
        "id", replace(prefill.pod.info.identity, **change), PROMPT, num_held=(0,), num_cached=0
    )
    transfer = Transfer(prefill.transport, Reserved((Region(0, 0, range(299)),), 0), start, lookback=0)
    async with Channels(rpc.Dialer()).borrow(prefill.address) as lease:
        with pytest.raises(TransferError, match=f"FAILED_PRECONDITION.*{message}"):
            await transfer.run(lease, print)
    assert prefill.forwards == []


async def test_a_chunk_and_a_single_page_may_each_exceed_grpcs_4_mib(cluster, tmp_path):
    cluster.folder = make_tiny(tmp_path, head_dim=512, num_key_value_heads=6)
    _, decode, router = await cluster.pair(page_size=128, kv_cache_tokens=512)
    assert 128 * decode.pod.context.pools[0].shape.slot_bytes > 4 << 20
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.chunks) == ("remote", (299,))
    await assert_undisturbed(cluster, answer)


async def test_a_crowd_with_cancels_in_small_pools_gets_undisturbed_answers(cluster):
    _, decode, router = await cluster.pair(kv_cache_tokens=480, chunk_size=40, local_prefill_tokens=20)
    prompts = [PROMPT[: 40 * (seed % 4)] + random_prompt(5 + 4 * seed, seed) for seed in range(24)]
    sampling = replace(SAMPLING, max_tokens=90, n=2)
    requests = [asyncio.create_task(router.client.generate(prompt, sampling)) for prompt in prompts]
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    for request in requests[::3]:
        request.cancel()
    await asyncio.wait(requests)
    assert decode.pod.load.pauses > 0
    quiet = await cluster.router(await cluster.pod("decode"))
    for prompt, request in zip(prompts, requests, strict=True):
        if not request.cancelled():
            assert request.result().choices == (await quiet.client.generate(prompt, sampling)).choices
    await cluster.idle()
