"""Too many requests, requests that are too large, deadlines, and clients that don't read."""

import asyncio
import io
import json
import threading
from dataclasses import replace

import aiohttp
import grpc
import pydantic
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from kvrelay import RequestError, Sampling
from kvrelay_protos.v1 import inference_pb2, inference_pb2_grpc
from router_service.api.openai.bodies import ChatBody
from router_service.fleet.chunk_policy import ChunkPolicies
from router_service.request import attempt
from router_service.request.origin import Origin
from support.chats import CHAT, TEXT
from support.cluster import until

SHORT = Sampling(max_tokens=3, seed=1, ignore_eos=True)


async def test_past_the_bound_a_request_is_refused_with_a_hint_and_later_let_in(cluster):
    decode = await cluster.pod("decode")
    router, gate = await cluster.router(decode, max_requests=3), decode.hold_at(0)
    held = asyncio.gather(
        router.client.generate([5], SHORT), router.post(TEXT, prompt=["a", "b"], max_tokens=1)
    )
    await until(lambda: router.router.admission.num_requests == 3)
    with pytest.raises(RequestError, match=r"limit of 3 requests \(--max-requests\); retry in 1 s") as caught:
        await router.client.generate([5], SHORT)
    assert (caught.value.code, caught.value.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
    async with aiohttp.request(
        "POST", f"http://{router.addresses.http}{TEXT}", json={"prompt": "a"}
    ) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert (await reply.json())["error"]["type"] == "rate_limit_error"
    assert (await router.get("/readyz"))[0] == 200
    gate.set()
    await held
    await cluster.idle()
    assert len((await router.client.generate([5], SHORT)).token_ids) == 3
    assert (await router.metrics())("kvrelay_router_requests_total", api="grpc", outcome="overloaded") == 1


async def test_pods_keep_a_deadline_by_themselves(cluster):
    prefill, decode, router = await cluster.pair(local_prefill_tokens=0)
    prefill.allow(0)
    decode_stream = router.router.fleet.links[router.view(decode)].stream
    decode_stream.release = lambda request_id: None  # as if the router's word never came
    with pytest.raises(RequestError) as caught:
        await router.client.generate([5, 6, 7], SHORT, timeout=1)
    assert (caught.value.code, prefill.is_held) == (grpc.StatusCode.DEADLINE_EXCEEDED, True)
    await until(lambda: not decode.pod._listeners)
    prefill.allow(None)
    await cluster.idle()
    assert decode.pod.meters.totals["generated_tokens"] == 0


async def test_a_request_whose_client_falls_behind_leaves_its_pod_and_is_resumed(cluster, monkeypatch):
    monkeypatch.setattr(attempt, "MAX_UNREAD_OUTPUTS", 50)
    _, decode, router = await cluster.pair()
    sampling = replace(SHORT, max_tokens=3000, n=2)
    stream = router.router.generate(await router.router.accept([5], sampling), Origin("grpc"))
    deltas = [await anext(stream)]
    await cluster.idle()
    assert decode.pod.meters.totals["generated_tokens"] < 3000
    monkeypatch.undo()
    deltas += [delta async for delta in stream]
    expected = await cluster.undisturbed([5], sampling)
    for index, choice in enumerate(expected.choices):
        assert [delta.token_ids[0] for delta in deltas if delta.index == index] == list(choice.token_ids)
    assert deltas[-1].trace.migrations == 0


@pytest.mark.parametrize("api", ["grpc", "openai", "vllm"])
async def test_a_client_that_stops_reading_its_socket_holds_no_pages_and_slows_nobody(
    cluster, monkeypatch, api
):
    monkeypatch.setattr(attempt, "MAX_UNREAD_OUTPUTS", 500)
    decode = await cluster.pod("decode", kv_cache_tokens=32768)
    router, options = await cluster.router(decode), {"max_tokens": 30000, "ignore_eos": True, "logprobs": 20}
    small_window = [("grpc.http2.bdp_probe", 0)]
    channel = await cluster.enter_async_context(
        grpc.aio.insecure_channel(router.addresses.grpc, small_window)
    )
    if api == "grpc":
        call = inference_pb2_grpc.InferenceStub(channel).Generate(
            inference_pb2.GenerateRequest(text="A", sampling=options)
        )
    elif api == "vllm":
        request = vllm_engine_pb2.GenerateRequest(text="A", sampling_params=options, stream=True)
        call = vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request)
    else:
        url, body = f"http://{router.addresses.http}{TEXT}", options | {"prompt": "A", "stream": True}
        call = await cluster.enter_async_context(aiohttp.request("POST", url, json=body))

    totals = decode.pod.meters.totals
    await until(lambda: totals["generated_tokens"] and not decode.pod.load.pages.held)
    assert len((await router.client.generate([5], SHORT)).token_ids) == 3
    assert (totals["generated_tokens"] < 25000, router.router.admission.num_requests) == (True, 1)
    call.close() if api == "openai" else call.cancel()
    await cluster.idle()


async def test_slow_tokenizing_holds_up_no_other_request(cluster, monkeypatch):
    _, _, router = await cluster.pair()
    gate, waiting, tokenizer = threading.Event(), [], router.router.model.tokenizer
    encode = tokenizer.encode

    def wait(*_):
        waiting.append(1)
        gate.wait()

    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: (len(text) > 9 and wait()) or encode(text[:9], **how)
    )
    crowd = asyncio.gather(*(router.client.generate("a" * 70_000, SHORT) for _ in range(20)))
    try:
        await until(lambda: router.router.admission.num_requests == 20 and waiting)
        assert len((await router.client.generate("Hi", SHORT)).token_ids) == 3
        assert len(waiting) <= 4
    finally:
        gate.set()
    await crowd


MESSAGE = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (TEXT, lambda: {"prompt": "a" * (17 << 20)}, 413, "16777216"),
        (TEXT, lambda: {"prompt": [1] * (1 << 20)}, 400, "commas and opening brackets; the limit is 1048576"),
        (CHAT, lambda: {"messages": [MESSAGE] * 10_001}, 400, "the limit is 10000"),
        (TEXT, lambda: {"prompt": "a", "stop": ["a"] * 33}, 400, "the limit is 32"),
        (TEXT, lambda: {"prompt": "a", "n": 129}, 400, "from 1 to 128"),
        (TEXT, lambda: {"prompt": "a", "logprobs": 21}, 400, "from 0 to 20"),
        (
            TEXT,
            lambda: {"prompt": "a", "guided_json": {"title": "a" * (1 << 18)}},
            400,
            "the limit is 262144",
        ),
        (
            TEXT,
            lambda: {"prompt": "a", "guided_json": {"title": "a" * (1 << 21)}},
            400,
            "the limit is 2097152",
        ),
        (TEXT, lambda: {"prompt": json.loads("[" * 202 + "]" * 202)}, 400, "recursion limit"),
    ],
)
async def test_each_limit_is_named(cluster, path, body, status, words):
    router = await cluster.router(await cluster.pod("decode"))
    async with aiohttp.request(
        "POST", f"http://{router.addresses.http}{path}", data=io.StringIO(json.dumps(body()))
    ) as reply:
        assert reply.status == status
        assert words in (await reply.json())["error"]["message"]


async def test_grpc_has_the_same_limits_on_size_and_messages(cluster):
    router = await cluster.router(await cluster.pod("decode"))
    for prompt, words in (("a" * (17 << 20), "16777216"), ([MESSAGE] * 10_001, "the limit is 10000")):
        with pytest.raises(RequestError, match=words):
            await router.client.generate(prompt, SHORT)


async def test_a_list_of_prompts_passes_the_bound_only_alone(cluster):
    decode = await cluster.pod("decode")
    router = await cluster.router(decode, max_requests=4)
    assert (await router.post(TEXT, prompt=["a"] * 9, max_tokens=1))[0] == 200
    gate, held = decode.hold_at(0), asyncio.create_task(router.client.generate([5], SHORT))
    await until(lambda: decode.is_held)
    assert (await router.post(TEXT, prompt=["a"] * 4, max_tokens=1))[0] == 429
    gate.set()
    await held
    await cluster.idle()


async def test_dropping_a_long_queue_takes_work_in_proportion(cluster, monkeypatch):
    decode = await cluster.pod("decode")
    router, gate, calls = await cluster.router(decode), decode.hold_at(0), []
    asking = asyncio.create_task(router.post(TEXT, prompt=["a"] * 1000, max_tokens=1))
    await until(lambda: len(router.view(decode).assignments) == 1000)
    current = ChunkPolicies.current
    monkeypatch.setattr(ChunkPolicies, "current", lambda *given: calls.append(1) or current(*given))
    asking.cancel()
    await until(lambda: not router.view(decode).assignments)
    gate.set()
    assert 0 < len(calls) < 5000
    await cluster.idle()


@pytest.mark.parametrize(
    "fields",
    [
        {str(at): 1 for at in range(5000)},
        {"stop_token_ids": ["a"] * 5000},
        {"logit_bias": {str(at): "a" for at in range(5000)}},
        {"messages": [MESSAGE | {"role": 1}] * 5000},
    ],
    ids=["fields", "list", "dict", "objects"],
)
def test_a_body_full_of_errors_is_given_up_at_the_first(fields):
    with pytest.raises(pydantic.ValidationError) as caught:
        ChatBody.model_validate({"messages": [MESSAGE]} | fields)
    assert caught.value.error_count() == 1
