import asyncio
import hashlib
import io
import json
import sys
import zipfile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from transformers import AutoTokenizer

from kvrelay import Sampling
from kvrelay_core import rpc
from kvrelay_core.checkpoint import open_checkpoint
from router_service.api.vllm.servicer import _zip_text_files
from support.checkpoints import EOS, VOCAB_SIZE, copy_with, random_prompt
from support.cluster import until
from support.gguf_files import write_llama

PROMPT = random_prompt(100)


async def connect(cluster, router):
    return VllmEngineStub(await cluster.enter_async_context(rpc.Dialer().open(router.addresses.grpc)))


def generate(stub, *, stream=False, request_id="", **params):
    tokenized = {"input_ids": PROMPT}
    return stub.Generate(
        pb.GenerateRequest(request_id=request_id, tokenized=tokenized, sampling_params=params, stream=stream)
    )


async def test_it_gives_the_tokens_of_our_own_api_with_zeros_read_as_vllm_means_them(cluster, tmp_path):
    defaults = {"temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.2, "top_k": 3}
    folder = copy_with(cluster.folder, tmp_path, "generation_config.json", **defaults)
    router = await cluster.router(await cluster.pod("prefill"), await cluster.pod("decode"), folder=folder)
    stub = await connect(cluster, router)
    for options in [
        {"seed": 0},
        {"temperature": 0},
        {"seed": 1, "temperature": 0.7, "top_p": 0.9, "top_k": 9, "min_p": 0.05, "n": 3},
        {"seed": 2, "repetition_penalty": 1.3, "presence_penalty": 0.3, "frequency_penalty": -0.3},
        {"seed": 3, "logit_bias": {EOS: 100}, "min_tokens": 5},
        {"seed": 4, "logit_bias": {EOS: 100}, "ignore_eos": True},
        {"seed": 5, "regex": "[a-c]{5}"},
        {"seed": 6, "json_object": True},
        {"seed": 7, "json_schema": '{"type": "integer"}'},
        {"seed": 8, "choice": ["yes", "no"]},
    ]:
        expected = await router.client.generate(PROMPT, Sampling(**{"max_tokens": 12, "top_k": 0} | options))
        options |= {"choice": {"choices": options["choice"]}} if "choice" in options else {}
        for stream in (False, True):
            responses = [each async for each in generate(stub, stream=stream, max_tokens=12, **options)]
            for index, choice in enumerate(expected.choices):
                (complete,) = (
                    r.complete for r in responses if r.HasField("complete") and r.complete.index == index
                )
                assert (tuple(complete.output_ids), complete.finish_reason) == (
                    choice.token_ids,
                    choice.finish_reason,
                )
                assert (complete.prompt_tokens, complete.cached_tokens) == (100, 96)
                assert complete.completion_tokens == len(choice.token_ids)
                chunked = [i for r in responses if r.chunk.index == index for i in r.chunk.token_ids]
                assert chunked == (complete.output_ids if stream else [])
    await cluster.idle()


async def test_logprobs_and_what_stopped_a_choice(cluster):
    router = await cluster.router(await cluster.pod("decode"))
    stub, options = (
        await connect(cluster, router),
        {"logit_bias": {70: 100}, "logprobs": 2, "prompt_logprobs": 1},
    )
    expected = await router.client.generate(PROMPT, Sampling(stop=["ee"], **options))
    first, second, last = [each async for each in generate(stub, stream=True, stop=["ee"], **options)]
    scores = first.chunk.input_logprobs
    assert [entry.value if entry.HasField("value") else None for entry in scores.token_logprobs] == [
        None,
        *(entry.logprob for entry in expected.prompt_logprobs),
    ]
    assert (tuple(scores.token_ids), len(scores.top_logprobs)) == (PROMPT, 100)
    assert not second.chunk.HasField("input_logprobs")
    assert tuple(second.chunk.output_logprobs.top_logprobs[0].values) == expected.logprobs[1].top_logprobs
    assert last.complete.output_logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert last.complete.matched_stop_str == "ee"
    request = pb.GenerateRequest(
        text="The ferry", sampling_params={"logit_bias": {70: 100}, "stop_token_ids": [70]}
    )
    assert (await stub.Generate(request).read()).complete.matched_token_id == 70


async def test_a_prompt_is_truncated_and_only_scored_and_a_stop_string_meets_special_tokens(cluster):
    stub = await connect(cluster, router := await cluster.router(await cluster.pod("decode")))
    expected = await router.client.generate(PROMPT[-9:], Sampling(max_tokens=1, prompt_logprobs=0))
    options = {"max_tokens": 0, "prompt_logprobs": 0, "truncate_prompt_tokens": 9}
    (only,) = [each.complete async for each in generate(stub, stream=True, **options)]
    assert (only.finish_reason, only.output_ids, tuple(only.input_logprobs.token_ids)) == (
        "length",
        [],
        PROMPT[-9:],
    )
    assert [each.value for each in only.input_logprobs.token_logprobs[1:]] == [
        each.logprob for each in expected.prompt_logprobs
    ]
    options = {"max_tokens": 2, "logit_bias": {EOS: 100}, "ignore_eos": True, "stop": ["<|end|>"]}
    for skips, reason in ((False, "stop"), (True, "length")):
        assert (
            await generate(stub, skip_special_tokens=skips, **options).read()
        ).complete.finish_reason == reason


async def test_abort_ends_only_the_named_request_and_loads_follow(cluster):
    prefill, decode, router = await cluster.pair(kv_cache_tokens=32768)
    stub = await connect(cluster, router)
    live = generate(stub, request_id="live", stream=True, ignore_eos=True)
    first = await live.read()
    prefill.allow(1)
    held = generate(stub, request_id="held", n=2, prompt_logprobs=0)
    await until(lambda: prefill.is_held)
    (load,) = (await stub.GetLoads(pb.GetLoadsRequest())).loads
    assert (load.num_running_reqs, load.num_total_reqs, load.max_total_num_tokens) == (2, 2, 32768)
    assert load.token_usage == load.num_used_tokens / 32768 > 0
    assert (await stub.GetServerInfo(pb.GetServerInfoRequest())).active_requests == 2

    await stub.Abort(pb.AbortRequest(request_ids=["held", "unknown"]))
    assert [(r.complete.index, r.complete.finish_reason) async for r in held] == [(0, "abort"), (1, "abort")]
    assert len(router.view(decode).assignments) == 1
    prefill.allow(None)
    await stub.Abort(pb.AbortRequest(request_ids=["live"]))
    responses = [first]
    while (response := await live.read()) is not grpc.aio.EOF:
        responses.append(response)
    assert responses[-1].complete.finish_reason == "abort"
    assert responses[-1].complete.output_ids == [
        i for response in responses for i in response.chunk.token_ids
    ]

    dropped = generate(stub, stream=True, ignore_eos=True)
    await dropped.read()
    dropped.cancel()
    await cluster.idle()
    assert (await stub.GetLoads(pb.GetLoadsRequest())).loads[0].num_total_reqs == 0


async def test_what_we_cannot_do_is_refused_by_name(cluster):
    stub = await connect(cluster, await cluster.router(await cluster.pod("decode")))
    for fields, message in [
        ({"sampling_params": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens must be at least 1"),
        ({"sampling_params": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"sampling_params": {"choice": {}}}, "choice is empty"),
        ({"sampling_params": {"logprobs": -1}}, "logprobs must be from 0 to 20"),
        ({"sampling_params": {"top_k": 2**32 - 1}}, "top_k must be"),
        ({"mm_inputs": {"im_token_id": 1}}, "mm_inputs is not supported"),
        ({"kv_transfer_params_json": "{}"}, "kv_transfer_params_json is not supported"),
        ({"data_parallel_rank": 1}, "data_parallel_rank is not supported"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
            await stub.Generate(pb.GenerateRequest(text="A", **fields)).read()


async def test_it_describes_the_model_and_hands_out_its_tokenizer(cluster):
    decode = await cluster.pod("decode")
    router = await cluster.router(decode)
    stub = await connect(cluster, router)
    info = await stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.vocab_size, info.max_context_length) == (
        str(cluster.folder),
        VOCAB_SIZE,
        4096,
    )
    assert (info.eos_token_ids, json.loads(info.default_sampling_params_json)) == ([EOS], {})
    chunks = [chunk async for chunk in stub.GetTokenizer(common_pb2.GetTokenizerRequest())]
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert archive.read("tokenizer.json") == await asyncio.to_thread(
        (cluster.folder / "tokenizer.json").read_bytes
    )
    assert all(name.endswith((".json", ".jinja")) for name in archive.namelist())

    assert (await stub.HealthCheck(pb.HealthCheckRequest())).healthy
    await decode.stop()
    await until(lambda: not router.router.ready)
    assert not (await stub.HealthCheck(pb.HealthCheckRequest())).healthy


def test_a_gguf_models_archive_opens_in_transformers(tmp_path):
    checkpoint = open_checkpoint(str(write_llama(tmp_path / "m.gguf")), weights=False)
    zipfile.ZipFile(io.BytesIO(_zip_text_files(checkpoint))).extractall(tmp_path / "files")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "files")
    assert tokenizer.encode("ab") == [1, 261]
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>[user] a</s>"
    )


async def test_without_the_extra_a_caller_is_told_what_to_install(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "smg_grpc_proto", None)
    router = await cluster.router(await cluster.pod("decode"))
    with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)UNIMPLEMENTED.*`vllm` extra"):
        await (await connect(cluster, router)).HealthCheck(pb.HealthCheckRequest())
    assert (await router.client.generate("A", Sampling(max_tokens=1))).token_ids
