from dataclasses import replace

import pytest

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity, Load, PodInfo, Report
from kvrelay_core.settings import RouterSettings
from router_service.fleet.placement import place
from router_service.fleet.registry import Registry
from support.checkpoints import random_prompt

PROMPT = random_prompt(1000)
TIMES = {"decode_step_ms": 10, "decode_row_ms": 1, "prefill_token_ms": 0.5}
LIVE = {"running": 4, "decode_rows": 4, "decoding_ids": tuple("abcd")}
QUEUE = {"running": 8, "backlog_tokens": 8000}


@pytest.fixture
def registry():
    return Registry("config")


def add(registry, role, cached_tokens=0, max_tokens=4096, shares_cores=False, **load):
    pod, hashes = registry.add(role, f"pod:{len(registry.pods)}"), PageHashes(PROMPT, 16)
    info = PodInfo(role, pod.address, Identity("config", "float32", "none", 16, "", "", ""), max_tokens)
    info = replace(info, shares_cores=shares_cores)
    registry.apply(
        pod, Report(0, Load(**load), tuple(hashes[p] for p in range(cached_tokens // 16)), info=info)
    )
    return pod


def placed(registry, prompt=PROMPT, reads_cache=True, local_prefill_tokens=64, **targets):
    pods = registry.ready("decode"), registry.ready("prefill")
    settings = RouterSettings(local_prefill_tokens=local_prefill_tokens, **targets)
    return place(prompt, *pods, settings, reads_cache=reads_cache)


@pytest.mark.parametrize(
    ("length", "cached", "reads_cache", "remote"),
    [(64, 0, True, False), (65, 0, True, True), (1000, 944, True, False), (1000, 944, False, True)],
)
def test_a_decode_pod_computes_only_a_short_uncached_part(registry, length, cached, reads_cache, remote):
    prefill, _ = add(registry, "prefill"), add(registry, "decode", cached)
    assert placed(registry, PROMPT[:length], reads_cache).prefill is (prefill if remote else None)


def test_a_prefill_pod_whose_pool_is_too_small_is_passed_over(registry):
    add(registry, "prefill", max_tokens=512)
    add(registry, "decode")
    assert placed(registry).prefill is None


@pytest.mark.parametrize(("running", "winner"), [(2, 1), (9, 0)])
def test_a_cached_prefix_outweighs_a_few_streams_but_not_many(registry, running, winner):
    pods = add(registry, "decode"), add(registry, "decode", 800, running=running)
    assert placed(registry).decode is pods[winner]


@pytest.mark.parametrize(("backlog", "winner"), [(700, 1), (900, 0)])
def test_prefill_pods_are_weighed_by_prefix_and_backlog(registry, backlog, winner):
    add(registry, "decode")
    pods = add(registry, "prefill"), add(registry, "prefill", 800, running=1, backlog_tokens=backlog)
    assert placed(registry).prefill is pods[winner]


def test_a_request_counts_once_from_when_it_is_sent_until_it_ends(registry):
    pod, request_id = add(registry, "decode"), registry.mint_request_id()
    pod.assign(request_id, 500)
    assert (pod.num_sequences, pod.backlog_tokens) == (1, 500)
    ids = (request_id, "another router's")
    assert registry.apply(pod, Report(1, Load(running=2, backlog_tokens=300, decoding_ids=ids), joined=ids))
    assert (pod.num_sequences, pod.backlog_tokens, pod.some_live_ids()) == (2, 300, set(ids))
    pod.unassign(request_id)
    assert (pod.num_sequences, pod.some_live_ids()) == (1, {"another router's"})
    assert registry.apply(pod, Report(2, Load(running=1), left=(request_id,)))
    assert (pod.num_sequences, pod.backlog_tokens) == (1, 0)


def test_an_evicted_page_ends_the_match(registry):
    pod, hashes = add(registry, "decode", 800), PageHashes(PROMPT, 16)
    evicted = tuple(hashes[page] for page in range(3, 50))
    assert not registry.apply(pod, Report(2, Load(), evicted=evicted))
    assert placed(registry).num_cached == 800
    assert registry.apply(pod, Report(1, Load(), evicted=evicted))
    assert placed(registry).num_cached == 48


@pytest.mark.parametrize(
    ("length", "on_prefill", "on_decode", "targets", "remote", "why"),
    [
        (30, TIMES, TIMES, {}, False, "the prompt is short"),
        (30, TIMES, TIMES | {"prefill_token_ms": 20}, {}, False, "the prompt is short"),
        (1000, TIMES, TIMES, {}, True, "the prompt is long"),
        (1000, {}, {}, {}, True, "the prompt is long"),
        (1000, TIMES | {"prefill_token_ms": 5}, TIMES, {}, True, "the prompt is long"),
        (1000, TIMES | QUEUE, TIMES, {}, False, "costs less"),
        (1000, TIMES | {"transfer_token_ms": 1}, TIMES, {}, False, "costs less"),
        (1000, TIMES | QUEUE, TIMES | LIVE, {}, True, "would stall"),
        (1000, QUEUE, LIVE, {}, True, "would stall"),
        (1000, TIMES | QUEUE, TIMES | LIVE, {"itl_target_ms": 100}, False, "costs less"),
        (1000, TIMES | {"transfer_token_ms": 0.1}, TIMES, {"ttft_target_ms": 550}, False, "--ttft-target-ms"),
        (1000, TIMES | QUEUE, TIMES | {"cached_tokens": 1000} | LIVE, {}, False, "costs less"),
    ],
)
def test_by_cost(registry, length, on_prefill, on_decode, targets, remote, why):
    prefill, _ = add(registry, "prefill", **on_prefill), add(registry, "decode", **on_decode)
    placement = placed(registry, PROMPT[:length], local_prefill_tokens=None, **targets)
    assert placement.prefill is (prefill if remote else None)
    assert why in placement.reason


def test_a_cached_prefix_does_not_draw_a_stream_that_would_break_the_gap_target(registry):
    empty, warm = add(registry, "decode", **TIMES), add(registry, "decode", 992, **TIMES, running=3)
    assert [placed(registry, itl_target_ms=ms).decode for ms in (13, 12)] == [warm, empty]


def test_a_prompt_follows_one_that_is_computing_its_prefix(registry):
    add(registry, "decode")
    _, busy = add(registry, "prefill"), add(registry, "prefill")
    busy.assign("first", 500)
    busy.expect_pages("first", placed(registry).pages)
    assert placed(registry).prefill is busy
    busy.unassign("first")
    assert placed(registry).prefill is not busy


@pytest.mark.parametrize(
    ("shares_cores", "length", "on_decode", "remote"),
    [
        (True, 256, {}, False),
        (False, 256, {}, True),
        (True, 1000, {}, True),
        (True, 256, LIVE, True),
        (True, 256, {"backlog_tokens": 9000}, True),
    ],
)
def test_on_shared_cores_a_burst_of_short_prompts_stays_on_the_decode_pod(
    registry, shares_cores, length, on_decode, remote
):
    add(registry, "prefill", shares_cores=shares_cores, **TIMES)
    load = TIMES | {"running": 12, "backlog_tokens": 3000} | on_decode
    add(registry, "decode", shares_cores=shares_cores, **load)
    assert bool(placed(registry, PROMPT[:length], local_prefill_tokens=None).prefill) == remote


@pytest.mark.parametrize(
    ("shares_cores", "length", "transfer_token_ms", "on_decode", "remote"),
    [
        (True, 2000, 0.05, {}, False),
        (True, 2000, 0.01, {}, True),
        (True, 3000, 0.05, {}, True),
        (True, 2000, 0.05, LIVE, True),
        (False, 2000, 0.05, {}, True),
    ],
)
def test_on_idle_shared_cores_a_prompt_of_one_forward_waits_for_no_slow_transfer(
    registry, shares_cores, length, transfer_token_ms, on_decode, remote
):
    add(registry, "prefill", shares_cores=shares_cores, **TIMES | {"transfer_token_ms": transfer_token_ms})
    add(registry, "decode", shares_cores=shares_cores, **TIMES | on_decode)
    assert bool(placed(registry, list(range(length)), local_prefill_tokens=None).prefill) == remote


@pytest.mark.parametrize(
    ("cached", "running", "why"),
    [
        (800, 2, "pod:1 has 800 more of its tokens cached than any other."),
        (800, 9, "pod:0 is less busy than one that has 800 more of its tokens cached."),
        (0, 2, "pod:0 is the least busy of those that have the most of it cached."),
    ],
)
def test_a_placement_says_why_its_pod_won(registry, cached, running, why):
    add(registry, "decode")
    add(registry, "decode", cached, running=running)
    assert placed(registry).explain().endswith(f"no prefill pod can take it. The decode pod {why}")
