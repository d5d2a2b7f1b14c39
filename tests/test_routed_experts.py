"""--return-routed-experts through real pods and routers. tests/test_families.py has it for every family."""

import asyncio
import base64
import io
import itertools
from dataclasses import replace

import numpy as np
import pytest

from kvrelay import AsyncClient, RequestError, Sampling
from kvrelay_core import routed_experts, rpc
from kvrelay_core.completion import join_deltas
from kvrelay_core.errors import InvalidRequestError, SetupError
from kvrelay_core.request import SamplingParams
from router_service.request.routed_experts import check_repeats
from support.chats import with_template
from support.checkpoints import make_tiny, random_prompt
from support.cluster import until
from support.engine import load
from support.families import FEW, make_shape
from support.oracle import Oracle

ON = {"return_routed_experts": True}
PROMPT = random_prompt(100)
SAMPLING = Sampling(max_tokens=12, temperature=1, seed=5, ignore_eos=True)
BODY = {"seed": 5, "ignore_eos": True, "return_token_ids": True}
CHAT = [{"role": "user", "content": "Which experts?"}]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Three layers, of which the second is dense. Its rows of 2 x 3 bytes need padding."""
    options = FEW | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
    }
    plain = make_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **options)
    return with_template(plain, tmp_path_factory.mktemp("chat"), "qwen_json")


@pytest.fixture(scope="module")
def oracle(moe):
    return Oracle(moe)


@pytest.fixture
def routed(cluster, moe):
    cluster.folder, cluster.settings = moe, cluster.settings | ON
    return cluster


def assert_routes(oracle, routes, token_ids, start=0):
    """This family's own code has the best expert first too."""
    np.testing.assert_array_equal(routes, oracle.routes(token_ids)[start:].astype(np.uint8), strict=True)


def decoded(holder):
    return np.load(io.BytesIO(base64.b64decode(holder["routed_experts"])))


async def test_every_http_api_gives_them_whole_and_on_its_last_event(routed, oracle):
    router = await routed.router(await routed.pod("decode"))
    for stream, start in itertools.product([False, True], [0, 3]):
        body = BODY | {"stream": stream} | ({"routed_experts_prompt_start": start} if start else {})
        for path, asked in {
            "/v1/completions": {"prompt": [PROMPT, PROMPT[:5]]},
            "/v1/chat/completions": {"messages": CHAT},
        }.items():
            _, reply = await router.post(path, **body, **asked, n=2, max_tokens=5)
            chunks = reply if stream else [reply]
            pieces = [choice for chunk in chunks for choice in chunk["choices"]]
            for index in range(2 * len(asked.get("prompt", "A"))):
                own = [piece for piece in pieces if piece["index"] == index]
                prompt = own[0].get("prompt_token_ids") or chunks[0]["prompt_token_ids"]
                answer = [token for piece in own for token in piece["token_ids"]]
                assert_routes(oracle, decoded(own[-1]), [*prompt, *answer], start)
                assert not any("routed_experts" in piece for piece in own[:-1])

        _, response = await router.post("/v1/responses", **body, input=CHAT, max_output_tokens=16)
        _, message = await router.post("/v1/messages", **body, messages=CHAT, max_tokens=5)
        for last in (response[-1]["response"], message[-2]) if stream else (response, message):
            assert_routes(oracle, decoded(last), last["prompt_token_ids"] + last["token_ids"], start)

    _, reply = await router.post("/v1/completions", prompt="A", max_tokens=1, return_routed_experts=False)
    assert "routed_experts" not in reply["choices"][0]
    for name, value in [
        ("routed_experts_prompt_start", -1),
        ("routed_experts_prompt_start", 101),
        ("routed_experts_start_len", 5),  # SGLang's, which would be misread if it were passed over
    ]:
        status, reply = await router.post("/v1/completions", prompt=PROMPT, **{name: value})
        assert (status, reply["error"]["param"]) == (400, name)
    # Each of these prompts is within the limit on repeated rows.
    status, reply = await router.post("/v1/completions", prompt=[PROMPT * 40] * 8, n=20, max_tokens=0)
    assert (status, reply["error"]["param"]) == (400, "n")


async def test_the_rows_fit_the_tokens_however_the_answer_ends(routed, oracle):
    client = (await routed.router(await routed.pod("decode"))).client
    for prompt, max_tokens in itertools.product([PROMPT[:1], PROMPT[:17]], [0, 1, 3]):
        for start in {0, len(prompt) - 1, len(prompt)}:
            sampling = replace(SAMPLING, n=2, max_tokens=max_tokens, routed_experts_prompt_start=start)
            for choice in (await client.generate(prompt, sampling)).choices:
                assert_routes(oracle, choice.routed_experts, prompt + choice.token_ids, start)

    # With one token to repeat, drafts are right, and a step has tokens beyond the stop.
    same = replace(SAMPLING, max_tokens=200, logit_bias={(await client.tokenize("a"))[-1]: 100})
    for sampling in (replace(same, stop=["a" * 18]), replace(same, stop_token_ids=[*same.logit_bias])):
        answer = await client.generate(PROMPT, sampling)
        assert (answer.finish_reason, len(answer.token_ids)) == ("stop", 18 if sampling.stop else 1)
        assert_routes(oracle, answer.routed_experts, PROMPT + answer.token_ids)


async def test_hits_and_transfers_carry_them_also_from_requests_that_had_none(transport, routed, oracle):
    prefill, decode, router = await routed.pair(chunk_size=40, local_prefill_tokens=0)
    await router.client.generate(PROMPT[:50], replace(SAMPLING, return_routed_experts=False))
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.usage.cached_tokens, answer.trace.transferred_tokens, decode.forwards) == (48, 51, [])
    assert prefill.forwards == [40, 9, 40, 11]
    assert_routes(oracle, answer.routed_experts, PROMPT + answer.token_ids)


async def test_they_pass_between_pods_of_other_sizes_and_int8_leaves_them_whole(routed):
    routed.settings |= {"kv_cache_dtype": "int8", "transfer": "grpc"}
    prefill = await routed.pod("prefill", tensor_parallel=2)
    split = await routed.router(prefill, await routed.pod("decode"))
    answer = await split.client.generate(PROMPT, replace(SAMPLING, max_tokens=0))
    alone = await routed.router(await routed.pod("decode", tensor_parallel=2))
    assert answer.trace.transferred_tokens == 99
    assert answer.choices == (await alone.client.generate(PROMPT, replace(SAMPLING, max_tokens=0))).choices


@pytest.mark.parametrize("num_generated", [0, 5])
async def test_a_failover_neither_loses_nor_repeats_a_row(routed, oracle, num_generated):
    """With 0, the prompt's routes have come, and no token has."""
    doomed, spare = await routed.pod("decode", draft_tokens=0), await routed.pod("decode")
    router, sampling = await routed.router(doomed), replace(SAMPLING, n=2, routed_experts_prompt_start=7)
    await router.client.generate(PROMPT[:97], replace(SAMPLING, max_tokens=0))  # so no chunk is left
    doomed.hold_at(num_generated)
    asking = asyncio.create_task(router.client.generate(PROMPT[:97], sampling))
    await until(lambda: doomed.is_held and router.view(doomed).streaming)
    router.router.fleet.add("decode", spare.address)
    await until(lambda: router.view(spare).ready)
    await doomed.stop()
    answer = await asking
    assert (answer.trace.migrations, answer.trace.decode_pod) == (1, spare.address)
    for choice in answer.choices:
        assert_routes(oracle, choice.routed_experts, PROMPT[:97] + choice.token_ids, 7)


async def test_a_long_array_crosses_grpc_in_pieces(routed, oracle, monkeypatch):
    monkeypatch.setattr(routed_experts, "PIECE_BYTES", 200)
    monkeypatch.setattr(rpc, "CHANNEL_OPTIONS", [("grpc.max_receive_message_length", 1000)])
    router, prompt = await routed.router(await routed.pod("decode", page_size=256)), random_prompt(400)
    async with AsyncClient(router.addresses.grpc) as client:
        deltas = [delta async for delta in client.stream(prompt, replace(SAMPLING, n=2, max_tokens=2))]
    for choice in join_deltas(deltas).choices:
        assert choice.finish_reason == "length"
        assert_routes(oracle, choice.routed_experts, prompt + choice.token_ids)


async def test_without_the_flag_there_are_none_and_to_ask_is_an_error(cluster, moe):
    cluster.folder = moe
    router = await cluster.router(decode := await cluster.pod("decode"))
    assert len(decode.cache.groups) == 1
    answer = await router.client.generate(PROMPT, replace(SAMPLING, routed_experts_prompt_start=0))
    assert answer.routed_experts is None
    for name, value in {"return_routed_experts": True, "routed_experts_prompt_start": 1}.items():
        with pytest.raises(RequestError, match=f"^{name} asks for routed experts"):
            await router.client.generate(PROMPT, replace(SAMPLING, **{name: value}))
        status, reply = await router.post("/v1/chat/completions", messages=CHAT, **{name: value})
        assert (status, reply["error"]["param"]) == (400, name)


async def test_a_pod_that_disagrees_with_its_router_is_not_used(cluster, moe):
    cluster.folder = moe
    off, on = await cluster.pod("decode"), await cluster.pod("decode", **ON)
    plain, routed = await cluster.router(off, on), await cluster.router(off, on, **ON)
    assert [router.view(pod).problem for router in (plain, routed) for pod in (off, on)] == [
        None,
        "it runs with --return-routed-experts, and the router without",
        "the router runs with --return-routed-experts, and this pod without",
        None,
    ]
    assert on.pod.info.identity.difference(off.pod.info.identity) == "--return-routed-experts on against off"


async def test_the_flag_is_an_error_on_a_dense_model(cluster, tiny, tmp_path):
    message = r"--return-routed-experts is for models with experts, and \S+ is dense"
    with pytest.raises(SetupError, match=message):
        await cluster.router(**ON)
    for folder in (tiny, make_shape(tmp_path, "gemma4_text", 0)[0]):  # some of that family's have experts
        with pytest.raises(SetupError, match=message):
            load(folder, **ON)


@pytest.mark.parametrize(("count", "dtype"), [(256, np.uint8), (257, np.uint16)])
async def test_past_256_experts_they_take_two_bytes(cluster, tmp_path, count, dtype):
    options = FEW | {"num_hidden_layers": 1, "num_experts": count, "moe_intermediate_size": 4}
    cluster.folder = folder = make_tiny(tmp_path, "qwen3_moe", **options, num_experts_per_tok=9)
    router = await cluster.router(await cluster.pod("decode", **ON), **ON)
    routes = (await router.client.generate(PROMPT, replace(SAMPLING, max_tokens=0))).routed_experts
    np.testing.assert_array_equal(routes, Oracle(folder).routes(PROMPT).astype(dtype), strict=True)
    assert routes.max() >= 254 + 2 * (count > 256)


def test_many_choices_may_not_repeat_a_long_prompts_rows():
    params = SamplingParams(max_tokens=1, n=128, routed_experts_prompt_start=0)
    with pytest.raises(InvalidRequestError, match="n must be at most 6, not 128"):
        check_repeats([100_000], params)
    for own in ({"n": 6}, {"routed_experts_prompt_start": 96_000}, {"routed_experts_prompt_start": None}):
        check_repeats([100_000], replace(params, **own))
