"""Every family, in each of its tiny shapes, against transformers and against itself.

A new family adds a row to support/families.py.
"""

import asyncio
import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from kvrelay import Sampling
from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.completion import join_deltas
from kvrelay_core.errors import SetupError
from kvrelay_core.families import FAMILIES
from pod_engine.loading.outline import build_model, outline
from pod_engine.models.layers.rope import RotationTables
from support.checkpoints import EOS, random_prompt
from support.cluster import Cluster, until
from support.engine import Driver, load, pod_settings, scripted_drafting
from support.families import SHAPES, make_shape
from support.forked import forked_pod
from support.oracle import Oracle
from support.ranks import threaded_ranks
from support.sides import DEVICE_NAME
from support.tiers import empty_pools

# EOS cuts n-grams short.
PROMPT = (*random_prompt(49), EOS, 7, EOS, EOS, *random_prompt(118, seed=1))
NUM_TOKENS = 40
GREEDY = {"temperature": 0, "max_tokens": NUM_TOKENS, "logprobs": 3}
CASES = [(family, number) for family, shapes in SHAPES.items() for number in range(len(shapes))]


@pytest.mark.quick
def test_every_family_has_two_shapes():
    assert {
        family.removesuffix("_text") for family, shapes in SHAPES.items() if shapes[1:]
    } == FAMILIES.keys()


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def case(request, tmp_path_factory):
    folder, twin = make_shape(tmp_path_factory.mktemp("shape"), *request.param)
    cache = outline(open_checkpoint(str(folder), weights=False)).cache
    specs, flags = cache.paged, {"return_routed_experts": bool(cache.routes)}
    unit = max(spec.entry_tokens for spec in specs)  # a page is whole ones
    prompt = random_prompt(100 * (unit == 128), seed=9) + PROMPT  # past the second entry of 128 tokens
    neighbours = [prompt[:-31] + random_prompt(9 + 20 * seed, seed + 2) for seed in range(3)]
    return SimpleNamespace(
        folder=folder,
        oracle=Oracle(twin),
        specs=specs,
        flags=flags,
        unit=unit,
        prompt=prompt,
        neighbours=neighbours,
    )


async def test_real_pods_give_transformers_tokens_with_the_same_bits_cached_batched_and_across_a_death(case):
    sampling, settings = Sampling(**GREEDY, ignore_eos=True), {"dtype": "float32"} | case.flags
    async with contextlib.AsyncExitStack() as stack:
        pods = [("prefill", None), ("decode", NUM_TOKENS // 2), ("decode", None)]
        starting = (
            stack.enter_async_context(forked_pod(role, case.folder, at, **settings)) for role, at in pods
        )
        prefill, doomed, decode = await asyncio.gather(*starting)
        cluster = await stack.enter_async_context(Cluster(case.folder))
        cluster.settings = case.flags
        ask = (await cluster.router(prefill, decode, chunk_size=50, local_prefill_tokens=16)).client.generate

        cold = await ask(case.prompt, replace(sampling, prompt_logprobs=3))
        assert (cold.trace.placement, cold.trace.chunks) == (
            "remote",
            (50,) * (len(case.prompt) // 50) + (20,),
        )
        case.oracle.assert_agrees(case.prompt, cold.prompt_logprobs, cold.logprobs, cold.routed_experts)
        assert (cold.routed_experts is not None) == case.flags["return_routed_experts"]
        *_, cached = await asyncio.gather(
            *(ask(prompt, sampling) for prompt in (*case.neighbours, case.prompt))
        )
        assert (cached.choices, cached.usage.cached_tokens) == (
            cold.choices,
            {171: 160, 271: 256}[len(case.prompt)],
        )

        router = await cluster.router(prefill, doomed)
        stream, deltas = router.client.stream(case.prompt, replace(sampling, cache_salt="another")), []
        while sum(len(delta.token_ids) for delta in deltas) < NUM_TOKENS // 2:
            deltas.append(await anext(stream))
        router.router.fleet.add("decode", decode.address)
        await until(lambda: router.view(decode).ready)
        doomed.kill()
        resumed = join_deltas(deltas + [delta async for delta in stream])
        assert (resumed.choices, resumed.trace.decode_pod) == (cold.choices, decode.address)


@pytest.mark.parametrize("family", SHAPES)
async def test_each_cache_tier_gives_the_bits_of_a_cold_run(tmp_path, family):
    folder, _ = make_shape(tmp_path, family, 0)
    routes = bool(outline(open_checkpoint(str(folder), weights=False)).cache.routes)
    sampling = Sampling(**GREEDY | {"max_tokens": 4}, ignore_eos=True)
    async with Cluster(folder) as cluster:
        cluster.settings, disk = {"return_routed_experts": routes, "kv_cache_tokens": 512}, tmp_path / "cache"
        prefill = await cluster.pod("prefill", host_cache_mib=32, disk_cache=disk, peer_cache="on")
        decode = await cluster.pod("decode", peer_cache="on")
        routers = {
            "host": await cluster.router(prefill, decode, local_prefill_tokens=0),
            "peer": await cluster.router(prefill, decode, local_prefill_tokens=999),
            "disk": await cluster.router(await cluster.pod("decode", disk_cache=disk)),
        }
        cold, size = await routers["host"].client.generate(PROMPT, sampling), decode.cache.page_size
        for tier, router in routers.items():
            await empty_pools(cluster)
            warm = await router.client.generate(PROMPT, sampling)
            assert (warm.trace.cache_tier, warm.usage.cached_tokens) == (tier, 170 // size * size)
            assert warm.choices == cold.choices
            assert not routes or (warm.routed_experts == cold.routed_experts).all()


@pytest.mark.parametrize(("dtype", "page_size", "chunk"), [("float32", 4, 37), ("bfloat16", 16, 7)])
def test_the_bits_are_the_same_chunked_batched_drafted_and_preempted(case, dtype, page_size, chunk):
    prompts, params = [(5,), case.prompt, *case.neighbours], GREEDY | {"temperature": 0.9, "seed": 3, "n": 2}
    alone = Driver.real(case.folder, dtype=dtype, draft_tokens=0, **case.flags)
    jobs = {
        prompt: alone.run(prompt, cache_salt=str(index), **params) for index, prompt in enumerate(prompts)
    }

    # Room for the longest sequence and little more.
    page_size = max(page_size, case.unit)
    windows = [spec.window for spec in case.specs] + [None] * case.flags["return_routed_experts"]
    room = max(window or len(case.prompt) + 69 for window in windows) + min(3 * page_size, 200)
    crowded = Driver.real(
        case.folder, dtype=dtype, page_size=page_size, kv_cache_tokens=room, threads=2, **case.flags
    )
    drafting = scripted_drafting(
        lambda prompt: alone.token_ids(jobs[prompt]), 7, crowded.runner.context.side_input
    )
    crowded.scheduler.drafting = drafting
    for prompt, job in jobs.items():
        crowded.submit(job, prompt, chunk=chunk, **params)
    crowded.finish()
    for job in jobs.values():
        assert [crowded.tokens(job, choice) for choice in range(2)] == [
            alone.tokens(job, choice) for choice in range(2)
        ]
        assert not alone.scheduler.routes or (crowded.routes(job) == alone.routes(job)).all()
    assert 0 < drafting.counts.accepted_tokens < drafting.counts.drafted_tokens
    assert crowded.scheduler.load().pauses


@pytest.mark.quick
def test_the_reference_kernels_give_transformers_tokens(case):
    case.oracle.assert_driver_agrees(
        Driver.real(case.folder, dtype="float32", kernels="reference", **case.flags), case.prompt, NUM_TOKENS
    )


def assert_int8_kv_stays_close(folder, prompt, **settings):
    """To float32, against its log-probabilities' spread. A median, as experts and selections can flip."""
    scores = []
    for own in ({}, {"kv_cache_dtype": "int8"} | settings):
        driver = Driver.real(folder, dtype="float32", **own)
        entries = driver.scores(driver.run(prompt, max_tokens=1, chunk=50, prompt_logprobs=0))
        scores.append(torch.tensor([entry.logprob for entry in entries]))
    assert 0 < (scores[0] - scores[1]).abs().median() < 0.03 * scores[0].std()


def test_an_int8_kv_cache_stays_close_or_is_refused_for_latents(case):
    if all(spec.num_heads for spec in case.specs):
        assert_int8_kv_stays_close(case.folder, PROMPT)
    else:
        with pytest.raises(SetupError, match=r"--kv-cache-dtype int8 .* this model caches latents"):
            load(case.folder, kv_cache_dtype="int8")


@pytest.mark.parametrize(("kernels", "device"), [("reference", "cpu"), ("triton", DEVICE_NAME)])
def test_layers_that_share_an_int8_kv_cache_stay_close_on_the_other_back_ends(tmp_path, kernels, device):
    folder, _ = make_shape(tmp_path, "gemma4_text", 0)
    assert_int8_kv_stays_close(folder, PROMPT[:16], kernels=kernels, device=device, kv_cache_tokens=64)


def test_two_ranks_give_transformers_tokens_and_have_one_ranks_identity(case):
    settings = {"dtype": "float32", "tensor_parallel": 2} | case.flags
    with threaded_ranks(case.folder, pod_settings(**settings)) as ranks:
        model = load(case.folder, ranks, **settings)
        case.oracle.assert_driver_agrees(Driver(model.scheduler, model.runner), case.prompt, NUM_TOKENS)
    assert model.identity == load(case.folder, dtype="float32", **case.flags).identity


@pytest.mark.parametrize("family", SHAPES)
def test_the_triton_kernels_give_transformers_tokens(tmp_path, family):
    folder, twin = make_shape(tmp_path, family, 0)
    cache = outline(open_checkpoint(str(folder), weights=False)).cache
    size = max(4, *(spec.entry_tokens for spec in cache.paged))
    driver = Driver.real(
        folder,
        dtype="float32",
        kernels="triton",
        device=DEVICE_NAME,
        page_size=size,
        kv_cache_tokens=16 * size,
        return_routed_experts=bool(cache.routes),
    )
    Oracle(twin).assert_driver_agrees(driver, PROMPT[35:56], 2, chunk=16)


@pytest.mark.parametrize(
    "family",
    [
        family
        for family in SHAPES
        if FAMILIES[family.removesuffix("_text")].architectures[1:] and family != "qwen4_exp_text"
    ],
)
def test_a_text_config_that_leaves_out_every_key_is_transformers_default_model(tmp_path, family):
    """A multimodal checkpoint's text_config may have only the keys that differ from those."""

    def built(text_config):
        checkpoint = Checkpoint("", tmp_path, {"text_config": text_config})
        build = outline(checkpoint)
        build = replace(build, rotations=RotationTables(build.config, 3, torch.device("cpu")))
        return (
            checkpoint.vocab_size,
            checkpoint.context_length,
            build.config.tie_word_embeddings,
            repr(build_model(checkpoint, build)),
        )

    assert built({"model_type": family}) == built(json.loads(AutoConfig.for_model(family).to_json_string()))
