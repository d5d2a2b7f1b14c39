"""A hybrid model's recurrent state on its way between two real pods. Every transport must pass."""

import itertools
from dataclasses import replace

import pytest
import torch

from kvrelay import RequestError, Sampling
from support.checkpoints import EOS, make_tiny, random_prompt, with_tensors
from support.cluster import until
from support.frames import flip_a_bit, is_state
from support.tables import row_ids

PROMPT = random_prompt(300)
SAMPLING = Sampling(max_tokens=24, temperature=1, seed=5, logprobs=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def serve_the_hybrid(cluster, transport, hybrid):
    cluster.folder = hybrid


@pytest.mark.parametrize(
    "settings", [{"page_size": 4, "chunk_size": 7}, {"page_size": 64, "threads": 2}], ids=str
)
async def test_remote_placement_gives_the_bits_of_local(cluster, transport, settings):
    if transport == "nixl":
        settings = settings | {"page_size": max(settings["page_size"], 16)}
    _, decode, router = await cluster.pair(**settings)
    sampling = replace(SAMPLING, n=3, prompt_logprobs=2)
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, sum(answer.trace.chunks), decode.forwards) == ("remote", 299, [])
    await cluster.assert_undisturbed(answer, PROMPT, sampling)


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
    assert (answer.trace.transferred_tokens, sum(answer.trace.chunks)) == (299 - on_decode, 299 - on_prefill)
    assert answer.usage.cached_tokens == max(on_prefill, on_decode)
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)


async def test_a_repeated_prompt_a_shared_system_prompt_and_a_next_turn_all_hit(cluster):
    _, decode, router = await cluster.pair()

    async def ask(prompt):
        answer = await router.client.generate(prompt, SAMPLING)
        await cluster.assert_undisturbed(answer, prompt, SAMPLING)
        await until(lambda: router.view(decode).cached == decode.pod._cached)
        return answer, answer.usage.cached_tokens, answer.trace.placement, answer.trace.transferred_tokens

    first, *_ = await ask(PROMPT)
    assert (await ask(PROMPT))[1:] == (288, "remote", 11)
    assert (await ask([*PROMPT, *first.token_ids, 5, 6]))[1:] == (320, "local", 0)
    assert (await ask(PROMPT[:200] + random_prompt(99, 1)))[1:] == (0, "remote", 106)
    assert (await ask(PROMPT[:200] + random_prompt(99, 2)))[1:] == (192, "remote", 106)


async def test_a_decode_pod_that_has_every_page_gets_just_the_state(cluster):
    prefill, _, router = await cluster.pair()
    await router.client.generate(PROMPT, SAMPLING)
    answer = await router.client.generate(PROMPT[:161], SAMPLING)
    assert (answer.trace.placement, answer.trace.prefill_pod) == ("remote", prefill.address)
    assert (answer.trace.transferred_tokens, answer.trace.chunks) == (0, (160,))
    await cluster.assert_undisturbed(answer, PROMPT[:161], SAMPLING)


@pytest.mark.parametrize("fault", ["missing", "short", "long"])
async def test_pages_without_their_whole_state_are_computed_again(cluster, fault):
    prefill, decode, router = await cluster.pair()

    async def damage(frame):
        if not is_state(frame, prefill.pod):
            return [frame]
        if fault == "missing":
            return []
        if frame.data:
            frame.data = frame.data * 2 if fault == "long" else frame.data[:-4]
        elif fault == "long":
            frame.offer.blocks.append(1)
        else:
            flip_a_bit(frame, prefill.pod)
        return [frame]

    prefill.tamper, sampling = damage, replace(SAMPLING, prompt_logprobs=1)
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.placement, decode.forwards, answer.usage.cached_tokens) == ("local", [299], 0)
    await cluster.assert_undisturbed(answer, PROMPT, sampling)


async def test_a_state_may_exceed_grpcs_4_mib(cluster, tmp_path):
    sizes = {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    cluster.folder = make_tiny(tmp_path, "qwen3_5_text", **sizes)
    _, decode, router = await cluster.pair(state_cache_mib=10)
    assert decode.pod.context.states[0].nbytes > 4 << 20
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert answer.trace.placement == "remote"
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)


async def test_a_bad_row_in_a_remote_prompt_reaches_the_client_and_both_pods_serve_on(
    cluster, hybrid, tmp_path
):
    table = (await cluster.pod("decode")).pod.context.side_input.lane.tables[0]
    prompt, good = (5,) * 100 + (6, 7, 8), (5,) * 99
    ids = row_ids(table, prompt, EOS)
    row = min(set(ids[101]) - {row for heads in ids[:101] for row in heads})
    shard = f"model.layers.1.ple.ple_embedding.ngram_embedding.shard_{row // 192}.weight"
    cluster.folder = with_tensors(
        hybrid, tmp_path, lambda tensors: tensors[shard][row % 192].fill_(torch.inf)
    )
    _, _, router = await cluster.pair(chunk_size=32)
    with pytest.raises(RequestError, match=f"row {row} of the n-gram table is damaged"):
        await router.client.generate(prompt, SAMPLING)
    await cluster.assert_undisturbed(
        await router.client.generate(good, Sampling(max_tokens=1, seed=1)),
        good,
        Sampling(max_tokens=1, seed=1),
    )
    assert [pod["lane"]["errors"] for pod in (await router.get("/status"))[1]["pods"]] == [1, 1]
