"""Granite 3.1 1B-A400M, through the default split."""

from dataclasses import replace

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from kvrelay import Client, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.completion import join_deltas
from support.checkpoints import ENGLISH
from support.cluster import Cluster, until
from support.forked import forked_pod
from support.oracle import Oracle, tokens_of_transformers
from support.processes import Processes
from support.weather import ask_for_the_weather

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def folder():
    return open_checkpoint(MODEL, weights=True).folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("granite")) as processes:
        yield processes.start("serve", MODEL, "--dtype=float32", "--kv-cache-tokens=4096")


async def test_routes_equal_transformers_cold_cached_split_and_after_a_failover(folder):
    flags = {"return_routed_experts": True}
    prompt = AutoTokenizer.from_pretrained(folder)(ENGLISH)["input_ids"][:150]
    sampling = Sampling(temperature=0, max_tokens=24, ignore_eos=True)
    async with Cluster(folder) as cluster:
        cluster.settings = flags

        def start(role, hangs_at=None):
            pod = forked_pod(role, folder, hangs_at, dtype="float32", kv_cache_tokens=1024, **flags)
            return cluster.enter_async_context(pod)

        decode = await start("decode")
        ask = (await cluster.router(decode)).client.generate
        cold, cached = await ask(prompt, sampling), await ask(prompt, sampling)
        assert (cold.usage.cached_tokens, cached.usage.cached_tokens) == (0, (len(prompt) - 1) // 16 * 16)

        prefill = await start("prefill")
        split = await (await cluster.router(prefill, decode, chunk_size=64)).client.generate(
            prompt, replace(sampling, cache_salt="split")
        )
        assert split.trace.transferred_tokens == len(prompt) - 1
        prefill.kill()

        router = await cluster.router(doomed := await start("decode", hangs_at=12))
        stream, deltas = router.client.stream(prompt, replace(sampling, cache_salt="moved")), []
        while sum(len(delta.token_ids) for delta in deltas) < 12:
            deltas.append(await anext(stream))
        router.router.fleet.add("decode", decode.address)
        await until(lambda: router.view(decode).ready)
        doomed.kill()
        moved = join_deltas(deltas + [delta async for delta in stream])
        assert moved.trace.migrations == 1

    assert cold.choices == cached.choices == split.choices == moved.choices
    assert cold.routed_experts.shape == (len(prompt) + 23, 24, 8)
    theirs = Oracle(folder).routes([*prompt, *cold.token_ids])
    np.testing.assert_array_equal(np.sort(cold.routed_experts), np.sort(theirs))
    assert (cold.routed_experts == theirs).mean() > 0.999  # two chosen ones that nearly tie may swap places


def test_greedy_tokens_equal_transformers_in_float32(server, folder):
    chat = [{"role": "user", "content": f"Sum this up.\n\n{ENGLISH}"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)[
        "input_ids"
    ]
    with Client(server.address()) as client:
        answer = client.generate(chat, Sampling(temperature=0, max_tokens=64, ignore_eos=True))
    assert (answer.trace.placement, answer.usage.prompt_tokens) == ("remote", len(prompt))
    assert answer.token_ids == tokens_of_transformers(folder, prompt, 64)


def test_it_calls_a_tool_and_uses_the_result(server):
    with openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none") as client:
        ask_for_the_weather(client, MODEL, stream=True)
