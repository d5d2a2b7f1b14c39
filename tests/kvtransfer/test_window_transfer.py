"""A model with sliding windows between two real pods. Every transport must pass."""

from dataclasses import replace

import pytest

from kvrelay import Sampling
from support.checkpoints import make_tiny, random_prompt
from support.cluster import until
from support.families import FULL, SLIDING
from support.frames import flip_a_bit

WINDOW = 40
PROMPT = random_prompt(10 * WINDOW + 11)  # a transfer ends at 410, in the page from 400
NEEDED = 410 - (400 - 3 * 16)
SAMPLING = Sampling(max_tokens=24, temperature=1, seed=5, logprobs=3, ignore_eos=True)

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("sliding"), "mistral", sliding_window=WINDOW)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    sizes = {"head_dim": 16, "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
    return make_tiny(tmp_path_factory.mktemp("mixed"), "gemma3_text", sliding_window=WINDOW, **sizes)


async def test_only_the_last_window_is_sent_and_a_pool_of_little_more_is_enough(cluster, sliding):
    cluster.folder = sliding
    _, decode, router = await cluster.pair(kv_cache_tokens=3 * WINDOW)
    sampling = replace(SAMPLING, max_tokens=10 * WINDOW, n=2, prompt_logprobs=1)
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, answer.trace.transferred_tokens) == ("remote", NEEDED)
    assert decode.pod.meters.totals["transfer_received_bytes"] == NEEDED * decode.transport.place_bytes[0]
    await cluster.assert_undisturbed(answer, PROMPT, sampling)


async def test_each_group_sends_its_own_part_and_the_router_then_knows_of_the_hit(cluster, mixed):
    cluster.folder = mixed
    _, decode, router = await cluster.pair(chunk_size=64)
    answer = await router.client.generate(PROMPT, SAMPLING)
    window_bytes, full_bytes = decode.transport.place_bytes
    assert decode.pod.meters.totals["transfer_received_bytes"] == NEEDED * window_bytes + 410 * full_bytes
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)

    await until(lambda: router.view(decode).cached == decode.pod._cached)
    again = await router.client.generate(PROMPT, SAMPLING)
    assert (again.trace.placement, again.usage.cached_tokens, again.choices) == ("local", 400, answer.choices)
    parting = PROMPT[:200] + random_prompt(
        9, seed=1
    )  # the decode pod has its full pages, but no window there
    other = await router.client.generate(parting, SAMPLING)
    assert (other.trace.placement, other.usage.cached_tokens, other.trace.transferred_tokens) == (
        "remote",
        192,
        48,
    )
    await cluster.assert_undisturbed(other, parting, SAMPLING)


@pytest.mark.parametrize("has_spare", [False, True])
async def test_a_window_that_arrives_damaged_comes_from_the_spare_or_is_computed(cluster, mixed, has_spare):
    cluster.folder = mixed
    first, *others = [await cluster.pod(role) for role in ["prefill"] * (1 + has_spare) + ["decode"]]
    router, sampling = (
        await cluster.router(first, *others, chunk_size=32),
        replace(SAMPLING, prompt_logprobs=1),
    )

    async def damage(frame):
        if (frame.group, frame.start) == (0, 384) and not frame.logprobs:
            flip_a_bit(frame, first.pod)
        return [frame]

    first.tamper, first.reseals = damage, False
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, sum(others[-1].forwards)) == (
        ("remote", 0) if has_spare else ("local", 410)
    )
    await cluster.assert_undisturbed(answer, PROMPT, sampling)


async def test_windows_cross_between_sizes(cluster, mixed):
    cluster.folder, greedy = mixed, replace(SAMPLING, temperature=0)
    router = await cluster.router(
        await cluster.pod("prefill", tensor_parallel=2), await cluster.pod("decode")
    )
    answer, expected = await router.client.generate(PROMPT, greedy), await cluster.undisturbed(PROMPT, greedy)
    assert (answer.trace.placement, answer.token_ids) == ("remote", expected.token_ids)
