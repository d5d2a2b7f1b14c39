"""The public API, through a real router and pods."""

import asyncio
import contextlib
import math
import re
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tokenizers import Tokenizer

from kvrelay import RequestError, Sampling
from kvrelay_core import rpc
from kvrelay_protos.v1 import inference_pb2 as pb
from kvrelay_protos.v1.inference_pb2_grpc import InferenceStub
from support.checkpoints import EOS, VOCAB_SIZE, copy_with, random_prompt

SEEDED = Sampling(max_tokens=60, seed=1, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]

BAD_PROMPTS = [
    ("", "prompt is empty"),
    ([], "prompt is empty"),
    ([5] * 4096, "prompt has 4096 tokens; the limit is 4095"),
    ("x" * 5_000_000, "prompt has 5000000 characters.*32768 tokens"),
    ([5, VOCAB_SIZE], "prompt has token id 331.*0 to 330"),
    ([-1, 5], "prompt has token id -1"),
    ([2**31], "prompt is not valid"),
    ([{"role": "", "content": "x"}], r"messages\[0\].role is empty"),
]
BAD_SAMPLING = [
    *(
        ({name: value}, f"{name} must be.*{limit}.*not {value}")
        for name, limit, values in [
            ("temperature", "0 to 100", [-0.1, 101, math.nan, math.inf]),
            ("top_k", "at least 0", [-1]),
            ("top_p", "0 to 1", [-0.1, 1.1, math.nan]),
            ("min_p", "0 to 1", [-1, 2, math.nan]),
            ("repetition_penalty", "0.01 to 100", [0, math.nan]),
            ("presence_penalty", "-2 to 2", [3, math.nan]),
            ("frequency_penalty", "-2 to 2", [-3, math.nan]),
            ("max_tokens", "0 to 4094", [-1, 4095]),
            ("truncate_prompt_tokens", "at least 1, or -1", [0, -2]),
            ("min_tokens", "0 to 4094", [-1, 4095]),
            ("logprobs", "0 to 20", [-1, 21]),
            ("prompt_logprobs", "0 to 20", [-1, 21]),
            ("n", "1 to 128", [0, 129]),
        ]
        for value in values
    ),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids has token id 331"),
    ({"stop_token_ids": range(VOCAB_SIZE), "min_tokens": 1}, "stop_token_ids must leave"),
    ({"logit_bias": {-1: 1}}, "logit_bias has token id -1"),
    ({"logit_bias": {5: math.nan}}, r"logit_bias\[5\] must be from -100 to 100"),
    ({"stop": ["", "a" * 257]}, r"stop\[1\] has 257 characters; the limit is 256"),
    ({"stop": ["a"] * 33}, "stop has 33 strings; the limit is 32"),
    ({"stop_token_ids": [1] * 300_000}, "stop_token_ids has 300000 entries"),
    ({"seed": 2**63}, "seed is not valid"),
]


@pytest.fixture
async def router(cluster):
    return (await cluster.pair())[2]


async def test_bad_input_is_named_while_another_stream_goes_on(cluster, router):
    sampling = replace(SEEDED, max_tokens=1500)
    bystander = router.client.stream(HELLO, sampling)
    token_ids = (await anext(bystander)).token_ids
    cases = [(prompt, {}, message) for prompt, message in BAD_PROMPTS]
    for prompt, fields, message in cases + [([5, 6], *case) for case in BAD_SAMPLING]:
        with pytest.raises(RequestError, match=message) as caught:
            await router.client.generate(prompt, Sampling(**fields))
        assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    token_ids += tuple([delta.token_ids[0] async for delta in bystander])
    assert token_ids == (await cluster.undisturbed(HELLO, sampling)).token_ids
    await cluster.idle()


async def test_unset_fields_take_the_checkpoints_defaults_and_zero_does_not(cluster, tiny, tmp_path):
    folder = copy_with(tiny, tmp_path, "generation_config.json", do_sample=True, temperature=3.0, top_k=50)
    router = await cluster.router(await cluster.pod("decode"), folder=folder)
    assert (await router.client.model_info()).defaults == Sampling(temperature=3.0, top_k=50)

    async def tokens(**fields):
        request = pb.GenerateRequest(text="Hello", sampling={"max_tokens": 30, "ignore_eos": True, **fields})
        return [response.token_ids[0] async for response in InferenceStub(channel).Generate(request)]

    async with rpc.Dialer().open(router.addresses.grpc) as channel:
        assert await tokens() != await tokens()
        assert await tokens(seed=0) == await tokens(seed=0, temperature=3, top_k=50, top_p=1, n=1)
        assert await tokens(seed=0) != await tokens(seed=0, top_k=0)
        assert await tokens(temperature=0) == await tokens(top_k=1) != await tokens(seed=0)


async def test_a_request_with_no_prompt_or_no_messages_is_refused(router):
    async with rpc.Dialer().open(router.addresses.grpc) as channel:
        for request in (pb.GenerateRequest(), pb.GenerateRequest(chat={})):
            call = InferenceStub(channel).Generate(request)
            assert await call.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert "is empty" in await call.details()
        not_utf8 = channel.unary_stream("/kvrelay.v1.Inference/Generate")(b"\x0a\x01\xff")
        assert await not_utf8.code() is grpc.StatusCode.INVALID_ARGUMENT


async def test_text_chat_and_token_ids_are_three_ways_to_one_answer(router):
    text = "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
    token_ids = await router.client.tokenize(HELLO)
    assert token_ids == await router.client.tokenize(text)
    answers = [await router.client.generate(prompt, SEEDED) for prompt in (HELLO, text, token_ids)]
    assert answers[0].choices == answers[1].choices == answers[2].choices
    assert answers[0].usage.prompt_tokens == len(token_ids)


async def test_streamed_text_joins_up_to_the_tokenizers_own(router, tiny):
    answer = await router.client.generate(HELLO, replace(SEEDED, n=8, temperature=2, max_tokens=200))
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    assert [choice.text for choice in answer.choices] == [
        tokenizer.decode(c.token_ids) for c in answer.choices
    ]
    assert answer.usage.completion_tokens == 8 * 200


async def test_a_stop_string_ends_only_its_own_choice(cluster, router):
    sampling = replace(SEEDED, n=2, max_tokens=300)
    full = await router.client.generate(HELLO, sampling)
    stop = next(s for s in re.findall("[ -~]{5}", full.text[20:]) if s not in full.choices[1].text)
    answer = await router.client.generate(HELLO, replace(sampling, stop=["never said", stop]))
    assert (answer.text, answer.finish_reason) == (full.text[: full.text.index(stop)], "stop")
    assert answer.token_ids == full.token_ids[: len(answer.token_ids)] != full.token_ids
    assert answer.choices[1] == full.choices[1]
    assert answer.usage.completion_tokens == len(answer.token_ids) + 300

    later = await router.client.generate(
        HELLO, replace(sampling, stop=[stop], min_tokens=len(answer.token_ids))
    )
    assert stop in later.text
    await cluster.idle()


async def test_a_choice_that_met_a_stop_string_stops_on_its_pod_too(cluster):
    _, decode, router = await cluster.pair(kv_cache_tokens=32768)
    sampling = Sampling(n=2, seed=1, ignore_eos=True, temperature=5)
    opening = await router.client.generate(HELLO, replace(sampling, max_tokens=12))
    async with contextlib.aclosing(
        router.client.stream(HELLO, replace(sampling, stop=[opening.text[:-1]]))
    ) as stream:
        while not (await anext(stream)).finish_reason:
            pass
        running = [decode.pod.load.running for _ in range(1000) if await anext(stream)]
        assert (running[-1], decode.pod.load.pauses) == (1, 0)


async def test_eos_and_stop_ids_end_an_answer_without_text(router):
    async def ending(token_id, **fields):
        answer = await router.client.generate(
            HELLO, Sampling(logit_bias={token_id: 100}, max_tokens=5, **fields)
        )
        return answer.token_ids.count(token_id), len(answer.token_ids), answer.finish_reason

    assert await ending(EOS) == (1, 1, "stop")
    assert await ending(EOS, ignore_eos=True) == (5, 5, "length")
    assert await ending(EOS, min_tokens=3) == (1, 4, "stop")
    assert await ending(70, ignore_eos=True, stop_token_ids=[70]) == (1, 1, "stop")
    assert (
        await router.client.generate(HELLO, Sampling(logit_bias={70: 100}, stop_token_ids=[70]))
    ).text == ""


async def test_max_tokens_defaults_to_the_rest_of_the_context(cluster):
    _, _, router = await cluster.pair(kv_cache_tokens=256)
    assert (await router.client.model_info()).context_length == 256
    for length in (200, 255):
        answer = await router.client.generate(random_prompt(length, length), Sampling(ignore_eos=True))
        assert (len(answer.token_ids), answer.finish_reason) == (256 - length, "length")


@pytest.mark.parametrize("how", ["close", "deadline", "router stops"])
async def test_a_stream_that_ends_early_frees_its_pods(cluster, how):
    _, decode, router = await cluster.pair(kv_cache_tokens=32768)
    sampling = Sampling(ignore_eos=True, n=4)
    stream = router.client.stream(random_prompt(100), sampling, timeout=0.5 if how == "deadline" else None)
    if how == "deadline":
        with pytest.raises(RequestError, match="Deadline"):
            _ = [delta async for delta in stream]
    else:
        await anext(stream)
        await (stream.aclose() if how == "close" else router.stop())
    await cluster.idle()
    assert decode.pod.load.pages.free > 0  # a run to the end would have used every page


async def test_streams_fail_if_no_decode_pod_is_back_in_time_and_a_later_one_is_used(cluster):
    _, decode, router = await cluster.pair(kv_cache_tokens=32768, failover_seconds=0.05)
    stream = router.client.stream(HELLO, Sampling(ignore_eos=True))
    await anext(stream)
    await decode.stop()
    with pytest.raises(RequestError, match=f"no decode pod is ready; {decode.address}") as caught:
        _ = [delta async for delta in stream]
    assert caught.value.code is grpc.StatusCode.UNAVAILABLE

    async with rpc.Dialer().open(router.addresses.grpc) as channel:
        statuses = aiter(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()))
        while (await anext(statuses)).status != health_pb2.HealthCheckResponse.NOT_SERVING:
            pass
        await cluster.pod("decode", port=decode.port)
        assert (await anext(statuses)).status == health_pb2.HealthCheckResponse.SERVING
    assert len((await router.client.generate(HELLO, SEEDED)).token_ids) == 60
    await cluster.idle()


async def test_every_server_offers_health_and_reflection(cluster):
    prefill, decode, router = await cluster.pair()
    servers = {prefill.address: "Prefill", decode.address: "Decode", router.addresses.grpc: "Inference"}
    for address, own in servers.items():
        async with rpc.Dialer().open(address) as channel:
            health = health_pb2_grpc.HealthStub(channel)
            checks = (health.Check(health_pb2.HealthCheckRequest(service=name)) for name in ("", "liveness"))
            assert {reply.status for reply in await asyncio.gather(*checks)} == {1}

            reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
            reply = await reflect(iter([reflection_pb2.ServerReflectionRequest(list_services="")])).read()
            names = [service.name for service in reply.list_services_response.service]
            assert {own, "Health"} <= {name.split(".")[-1] for name in names}
            requests = [reflection_pb2.ServerReflectionRequest(file_containing_symbol=name) for name in names]
            assert all(
                [reply.HasField("file_descriptor_response") async for reply in reflect(iter(requests))]
            )


async def test_options_that_amount_to_others_give_their_answers(router):
    async def choices(prompt, **fields):
        return (await router.client.generate(prompt, replace(SEEDED, max_tokens=12, **fields))).choices

    prompt = random_prompt(5000)
    assert await choices(HELLO, top_p=0) == await choices(HELLO, temperature=0) != await choices(HELLO)
    assert await choices(HELLO, stop=[""]) == await choices(HELLO)
    assert await choices(prompt, truncate_prompt_tokens=7) == await choices(prompt[-7:])


async def test_special_tokens_and_what_stopped_the_text_are_shown_on_request(router):
    async def text(**fields):
        sampling = Sampling(max_tokens=3, temperature=0, logit_bias={EOS: 100})
        return (await router.client.generate(HELLO, replace(sampling, **fields))).text

    assert await text(ignore_eos=True) == await text(skip_special_tokens=False) == ""
    assert await text(include_stop_str_in_output=True) == ""
    assert await text(skip_special_tokens=False, include_stop_str_in_output=True) == "<|end|>"
    spelled = {"skip_special_tokens": False, "ignore_eos": True}
    assert await text(**spelled) == "<|end|>" * 3
    assert await text(**spelled, stop=["><|e"]) == "<|end|"
    assert await text(**spelled, stop=["><|e"], include_stop_str_in_output=True) == "<|end|><|e"


@pytest.mark.parametrize(
    ("model", "placement"), [("tiny", "local"), ("tiny", "remote"), ("hybrid", "remote")]
)
async def test_max_tokens_0_scores_a_prompt_that_fills_the_context(cluster, request, model, placement):
    cluster.folder = request.getfixturevalue(model)
    *_, router = await cluster.pair(
        kv_cache_tokens=256, local_prefill_tokens=64 if placement == "remote" else 999
    )
    prompt = random_prompt((await router.client.model_info()).context_length)
    sampling = Sampling(max_tokens=0, prompt_logprobs=1, n=2)
    answer = await router.client.generate(prompt, sampling)
    assert [(each.token_ids, each.finish_reason) for each in answer.choices] == [((), "length")] * 2
    assert [entry.token_id for entry in answer.prompt_logprobs] == list(prompt[1:])
    assert (answer.usage.completion_tokens, answer.trace.placement) == (0, placement)
    assert (await router.metrics())("kvrelay_router_prompt_tokens_total") == len(prompt) == 256
    shorter = await router.client.generate(prompt[:-1], replace(sampling, max_tokens=1))
    assert answer.prompt_logprobs[:-1] == shorter.prompt_logprobs
    for unscored in (prompt, prompt[:1]):
        assert (await router.client.generate(unscored, Sampling(max_tokens=0))).finish_reason == "length"
    with pytest.raises(RequestError, match=r"prompt has 257 tokens; the limit is 256$"):
        await router.client.generate([*prompt, 5], sampling)
    await cluster.idle()
