import pytest

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity, Load, PodInfo, Report
from router_service.fleet.placement import place
from router_service.fleet.registry import Registry
from support.checkpoints import random_prompt

PROMPT = random_prompt(1000)


@pytest.fixture
def registry():
    return Registry("config")


def add(registry, role, cached_tokens=0, max_tokens=4096, **load):
    pod, hashes = registry.add(role, f"pod:{len(registry.pods)}"), PageHashes(PROMPT, 16)
    info = PodInfo(role, pod.address, Identity("config", "float32", "none", 16, "", "", ""), max_tokens)
    registry.apply(
        pod, Report(0, Load(**load), tuple(hashes[p] for p in range(cached_tokens // 16)), info=info)
    )
    return pod


def placed(registry, prompt=PROMPT, reads_cache=True):
    pods = registry.ready("decode"), registry.ready("prefill")
    return place(prompt, *pods, reads_cache=reads_cache, local_prefill_tokens=64)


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
