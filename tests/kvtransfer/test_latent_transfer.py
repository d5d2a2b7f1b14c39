"""Latents, and V4's window, entries and state, between two real pods. Every transport must pass."""

from dataclasses import replace

import pytest

from kvrelay import Sampling
from support.checkpoints import random_prompt
from support.families import make_shape

PROMPT = random_prompt(400)
SAMPLING = Sampling(max_tokens=6, temperature=1, seed=5, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return make_shape(tmp_path_factory.mktemp("v3"), "deepseek_v3", 0)[0]


async def test_only_the_latents_travel(cluster, v3):
    cluster.folder, cluster.settings, sizes = v3, {"transfer": "grpc"}, []
    prefill, _, router = await cluster.pair()

    async def count(frame):
        sizes.append(len(frame.data))
        return [frame]

    prefill.tamper = count
    await cluster.assert_undisturbed(await router.client.generate(PROMPT, SAMPLING), PROMPT, SAMPLING)
    assert sum(sizes) == 399 * 2 * (20 + 8) * 4


async def test_v4s_entries_leave_chunk_by_chunk_and_give_the_bits_of_local(cluster, transport, v4):
    cluster.folder, sampling, frames = v4, replace(SAMPLING, n=2), []
    prefill, decode, router = await cluster.pair(chunk_size=130, local_prefill_tokens=0)

    async def note(frame):
        frames.append((frame.group, frame.start))
        return [frame]

    prefill.tamper = note
    answer = await router.client.generate(PROMPT, sampling)
    assert (answer.trace.chunks, decode.forwards) == ((130, 130, 130, 9), [])
    assert {(group, start) for group in (1, 2, 3) for start in (0, 128, 256, 384)} <= set(frames)
    await cluster.assert_undisturbed(answer, PROMPT, sampling)

    longer = PROMPT[:300] + random_prompt(200, seed=1)
    answer = await router.client.generate(longer, SAMPLING)
    assert (answer.usage.cached_tokens, answer.trace.transferred_tokens) == (256, 499 - 256)
    await cluster.assert_undisturbed(answer, longer, SAMPLING)


@pytest.mark.parametrize(("transfer", "sizes"), [("grpc", (2, 1)), ("auto", (1, 2))], ids=str)
async def test_pods_of_different_sizes_give_the_tokens_of_one_rank(cluster, v4, transfer, sizes):
    cluster.folder, cluster.settings, greedy = v4, {"transfer": transfer}, replace(SAMPLING, temperature=0)
    prefill = await cluster.pod("prefill", tensor_parallel=sizes[0])
    decode = await cluster.pod("decode", tensor_parallel=sizes[1])
    answer = await (await cluster.router(prefill, decode)).client.generate(PROMPT, greedy)
    assert (answer.token_ids, decode.forwards) == ((await cluster.undisturbed(PROMPT, greedy)).token_ids, [])
