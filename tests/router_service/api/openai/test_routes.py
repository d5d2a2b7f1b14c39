import asyncio
import json
from dataclasses import asdict

import aiohttp
import jsonschema
import openai
import pytest

from kvrelay import Sampling
from router_service.api.openai.bodies import ChatBody
from support.chats import CHAT, FORMATS, HELLO, SCHEMAS, SHORT_TOOLS, TEXT, chat, served
from support.checkpoints import ENGLISH, EOS, copy_with, random_prompt
from support.cluster import until
from support.sdks import CHAT_TOOLS

OPTIONS = [
    {"temperature": 0},
    {"seed": 0},
    {"seed": 1, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.05, "n": 3},
    {"seed": 2, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -0.5},
    {"seed": 3, "logit_bias": {EOS: 100}, "min_tokens": 5},
    {"seed": 4, "logit_bias": {EOS: 100}, "ignore_eos": True},
    {"seed": 5, "logit_bias": {70: 6, 71: 6}, "stop_token_ids": [70], "n": 2},
    {"seed": 6, "logit_bias": {70: 6}, "stop": ["e"], "cache_salt": "tenant"},
]


def joined(chunks, index, read):
    return [read(choice) for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


async def test_http_and_grpc_give_the_same_tokens_streamed_or_not(cluster, tmp_path):
    defaults = copy_with(cluster.folder, tmp_path, "generation_config.json", temperature=0.6, top_k=20)
    router = await cluster.router(await cluster.pod("prefill"), await cluster.pod("decode"), folder=defaults)
    for options in OPTIONS:
        for path, body, prompt in [(CHAT, {"messages": HELLO}, chat()), (TEXT, {"prompt": ENGLISH}, ENGLISH)]:
            expected = await router.client.generate(prompt, Sampling(max_tokens=20, **options))
            body |= {"max_tokens": 20, "return_token_ids": True, **options}
            (_, whole), (_, chunks) = (
                await router.post(path, **body),
                await router.post(path, **body, stream=True),
            )
            assert len(whole["choices"]) == len(expected.choices)
            for index, (ours, choice) in enumerate(zip(expected.choices, whole["choices"], strict=True)):
                text = choice["message"]["content"] if path == CHAT else choice["text"]
                assert (text, choice["finish_reason"]) == (ours.text, ours.finish_reason)
                assert (tuple(choice["token_ids"]), choice.get("stop_reason")) == (
                    ours.token_ids,
                    ours.matched_stop,
                )
                assert (
                    "".join(
                        joined(
                            chunks, index, lambda c: c.get("text") or c.get("delta", {}).get("content", "")
                        )
                    )
                    == text
                )
                assert [i for ids in joined(chunks, index, lambda c: c["token_ids"]) for i in ids] == choice[
                    "token_ids"
                ]
                assert joined(chunks, index, lambda c: c["finish_reason"])[-1] == ours.finish_reason
            assert (
                whole["usage"]["total_tokens"]
                == expected.usage.prompt_tokens + expected.usage.completion_tokens
            )
    await cluster.idle()


async def test_a_reply_has_its_trace_and_cached_tokens_and_a_salt_keeps_caches_apart(cluster):
    prefill, decode, router = await cluster.pair()
    prompt, seen = random_prompt(200), []
    for salt in (None, None, "a", "b", "a"):
        _, reply = await router.post(TEXT, prompt=prompt, max_tokens=1, cache_salt=salt)
        seen.append((reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["kvrelay"]["placement"]))
    assert seen == [(0, "remote"), (192, "local"), (0, "remote"), (0, "remote"), (192, "local")]
    assert (reply["id"], reply["kvrelay"]["decode_pod"]) == (
        f"cmpl-{reply['kvrelay']['request_id']}",
        decode.address,
    )
    other = await cluster.router(prefill, await cluster.pod("decode"))
    hits = [
        (await other.client.generate(prompt, Sampling(max_tokens=1, cache_salt=s))).usage.cached_tokens
        for s in "bc"
    ]
    assert hits == [192, 0]


async def test_a_list_of_prompts_gives_n_choices_for_each_in_order(router):
    prompts, options = ["The ferry", list(random_prompt(9)), "A"], {"n": 2, "seed": 1, "max_tokens": 6}
    expected = [await router.client.generate(prompt, Sampling(**options)) for prompt in prompts]
    texts = [choice.text for answer in expected for choice in answer.choices]
    _, whole = await router.post(TEXT, prompt=prompts, **options)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(texts))
    assert whole["usage"]["prompt_tokens"] == sum(answer.usage.prompt_tokens for answer in expected)
    assert len({choice["kvrelay"]["request_id"] for choice in whole["choices"]}) == 3
    _, chunks = await router.post(
        TEXT, prompt=prompts, **options, stream=True, stream_options={"include_usage": True}
    )
    assert ["".join(joined(chunks, index, lambda choice: choice["text"])) for index in range(6)] == texts
    assert [chunk["usage"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["usage"]]
    assert chunks[-1]["choices"] == []


@pytest.mark.parametrize("max_tokens", [0, 4])
async def test_echo_scores_the_prompt_and_gives_each_token_its_offset(router, max_tokens):
    prompt, bias = "<|start|>The ferry é left", {70: 100}
    sampling = Sampling(max_tokens=4, logit_bias=bias, logprobs=2, prompt_logprobs=2)
    expected = await router.client.generate(prompt, sampling)
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "logit_bias": bias}
    _, reply = await router.post(TEXT, **body)
    (choice,), entries = reply["choices"], expected.prompt_logprobs + expected.logprobs[:max_tokens]
    logprobs = choice["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (prompt + "e" * max_tokens, max_tokens)
    assert logprobs["token_logprobs"] == [None, *(entry.logprob for entry in entries)]
    assert [sorted(top.values())[::-1][:2] for top in logprobs["top_logprobs"][1:]] == [
        list(e.top_logprobs) for e in entries
    ]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith("é" if token.startswith("bytes:") else token, offset)

    _, chunks = await router.post(TEXT, **body, stream=True)
    for name, values in logprobs.items():
        assert [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][name]] == values


async def test_a_chat_has_logprobs_whose_bytes_spell_its_text(router):
    expected = await router.client.generate(
        chat(), Sampling(seed=1, max_tokens=9, logprobs=3, prompt_logprobs=1)
    )
    options = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 1, "return_token_ids": True}
    _, reply = await router.post(CHAT, messages=HELLO, seed=1, max_completion_tokens=9, **options)
    content = reply["choices"][0]["logprobs"]["content"]
    assert (
        bytes(byte for entry in content for byte in entry["bytes"]).decode(errors="replace") == expected.text
    )
    assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in content] == [
        list(e.top_logprobs) for e in expected.logprobs
    ]
    scored = zip(reply["prompt_token_ids"][1:], reply["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token_id)]["logprob"] for token_id, entry in scored] == [
        e.logprob for e in expected.prompt_logprobs
    ]


async def test_null_text_parts_and_options_that_change_nothing_are_taken(router):
    plain = {"messages": [{"role": "system", "content": "a\nb"}], "seed": 1, "max_tokens": 5}
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"], "name": None}
    ]
    extras = {
        "user": "u",
        "best_of": 1,
        "top_k": -1,
        "stream_options": {"include_usage": None},
        "audio": None,
    }
    _, expected = await router.post(CHAT, **plain)
    _, reply = await router.post(
        CHAT, **dict.fromkeys(ChatBody.model_fields) | plain | extras | {"messages": parts}
    )
    assert reply["choices"] == expected["choices"]


# V3 and V3.2 differ from V3.1 and V4 only in their fixed texts.
@pytest.mark.parametrize("family", [name for name in FORMATS if name not in ("deepseek_v3", "deepseek_v3_2")])
async def test_the_openai_client_gets_the_reasoning_and_calls_that_grpc_gets(cluster, templated, family):
    router = await cluster.router(
        await cluster.pod("decode", folder=templated[family]), folder=templated[family]
    )
    closers = map(
        served(templated[family]).tokenizer.token_id, ["</think>", "[/THINK]", "<channel|>", "<|end|>", "]"]
    )
    options = {"seed": 3, "max_tokens": 900, "logit_bias": dict.fromkeys(filter(None, closers), 5) | {EOS: 3}}
    expected = await router.client.generate(
        chat(tools=SHORT_TOOLS, tool_choice="required"), Sampling(**options)
    )
    assert (expected.finish_reason, expected.text) == ("tool_calls", "")
    assert expected.reasoning or family != "qwen_xml"
    for call in expected.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])

    options |= {
        "model": str(templated[family]),
        "messages": HELLO,
        "tools": CHAT_TOOLS,
        "tool_choice": "required",
    }
    async with openai.AsyncOpenAI(base_url=f"http://{router.addresses.http}/v1", api_key="-") as client:
        whole = await client.chat.completions.create(**options)
        async with client.chat.completions.stream(**options) as stream:
            streamed = await stream.get_final_completion()
        for (choice,) in (whole.choices, streamed.choices):
            calls = choice.message.tool_calls
            assert [(c.function.name, c.function.arguments) for c in calls] == [
                (c.name, c.arguments) for c in expected.tool_calls
            ]
            assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", len(calls))
            assert getattr(choice.message, "reasoning_content", "") == expected.reasoning
            results = [{"role": "tool", "tool_call_id": call.id, "content": "Dry."} for call in calls]
            next_turn = {
                "messages": [*HELLO, choice.message.model_dump(), *results],
                "tool_choice": "none",
                "max_tokens": 1,
            }
            assert (
                await client.chat.completions.create(**options | next_turn)
            ).usage.prompt_tokens > whole.usage.prompt_tokens


async def test_a_call_that_a_stop_id_cut_short_does_not_finish_as_tool_calls(router):
    (brace,), named = await router.client.tokenize("}"), {"type": "function", "function": {"name": "weather"}}
    _, reply = await router.post(
        CHAT, messages=HELLO, tools=CHAT_TOOLS, tool_choice=named, stop_token_ids=[brace], seed=1
    )
    assert (len(reply["choices"][0]["message"]["tool_calls"]), reply["choices"][0]["finish_reason"]) == (
        1,
        "stop",
    )


async def test_variables_and_reasoning_effort_reach_the_template(cluster, tmp_path):
    template = "{{ reasoning_effort }} {{ mood }}"
    folder = copy_with(cluster.folder, tmp_path, "tokenizer_config.json", chat_template=template)
    router = await cluster.router(await cluster.pod("decode"), folder=folder)
    options = {"reasoning_effort": "low", "chat_template_kwargs": {"mood": "calm"}, "return_token_ids": True}
    _, reply = await router.post(CHAT, messages=HELLO, max_tokens=1, **options)
    assert reply["prompt_token_ids"] == await router.client.tokenize("low calm")


async def test_each_way_to_ask_for_a_structure_is_the_grpc_one(router):
    schema = SCHEMAS["weather"] | {"additionalProperties": False}
    for ours, bodies in [
        (
            {"json_schema": json.dumps(schema)},
            [
                {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}}},
                {"structured_outputs": {"json": json.dumps(schema)}},
                {"guided_json": schema},
            ],
        ),
        (
            {"json_object": True},
            [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
        ),
        (
            {"regex": "[a-c]{5}"},
            [{"structured_outputs": {"regex": "[a-c]{5}"}}, {"guided_regex": "[a-c]{5}"}],
        ),
        (
            {"choice": ["yes", "no"]},
            [{"structured_outputs": {"choice": ["yes", "no"]}}, {"guided_choice": ["yes", "no"]}],
        ),
        ({}, [{"response_format": {"type": "text"}}]),
    ]:
        expected = await router.client.generate("Go", Sampling(seed=1, max_tokens=30, **ours))
        for body in bodies:
            _, reply = await router.post(TEXT, prompt="Go", seed=1, max_tokens=30, **body)
            assert reply["choices"][0]["text"] == expected.text


async def test_nothing_goes_out_before_the_first_token_which_brings_the_role(cluster):
    prefill, _, router = await cluster.pair()
    prefill.allow(0)
    body = {
        "messages": [{"role": "user", "content": ENGLISH}],
        "max_tokens": 3,
        "n": 2,
        "stream": True,
        "return_token_ids": True,
    }
    async with aiohttp.ClientSession() as session:
        headers = asyncio.ensure_future(session.post(f"http://{router.addresses.http}{CHAT}", json=body))
        await until(lambda: prefill.is_held)
        await router.get("/healthz")
        assert not headers.done()
        prefill.allow(None)
        lines = (await (await headers).text()).split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    for index in range(2):
        pieces = joined(chunks, index, lambda choice: (choice["delta"].get("role"), len(choice["token_ids"])))
        assert pieces == [("assistant", 1), (None, 1), (None, 1)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_a_client_that_disconnects_cancels_its_requests(cluster, stream, stage):
    prefill, decode, router = await cluster.pair(kv_cache_tokens=32768)
    prefill.allow(0 if stage == "prefill" else None)
    body = {"prompt": [random_prompt(100), random_prompt(100, 1)], "ignore_eos": True, "stream": stream}
    asking = asyncio.create_task(router.post(TEXT, **body))
    await until(lambda: prefill.is_held if stage == "prefill" else len(decode.pod.load.decoding_ids) == 2)
    asking.cancel()
    await until(lambda: not router.view(decode).assignments)
    prefill.allow(None)
    await cluster.idle()
    assert (await router.metrics())("kvrelay_router_requests_total", api="openai", outcome="cancelled") == 2


async def test_a_pod_that_stays_away_is_an_error_event_in_a_stream_and_then_a_503(cluster):
    decode = await cluster.pod("decode", kv_cache_tokens=32768)
    router = await cluster.router(decode, failover_seconds=0.05)
    asking = asyncio.create_task(router.post(TEXT, prompt="A", ignore_eos=True, stream=True))
    await until(lambda: router.router.monitor.token_gap.recent(asyncio.get_running_loop().time()))
    await decode.stop()
    status, chunks = await asking
    assert (status, chunks[-1]["error"]["type"]) == (200, "server_error")
    await until(lambda: not router.router.ready)
    status, reply = await router.post(CHAT, messages=HELLO, stream=True)
    assert (status, reply["error"]["message"][:22]) == (503, "no decode pod is ready")


async def test_the_model_is_listed_by_its_name_as_typed(router, cluster):
    _, listed = await router.get("/v1/models")
    assert [(card["id"], card["max_model_len"]) for card in listed["data"]] == [(str(cluster.folder), 4096)]
    assert await router.get(f"/v1/models/{cluster.folder}") == (200, listed["data"][0])


async def test_a_stream_ends_with_the_trace_and_can_count_as_it_goes(router):
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, chunks = await router.post(
        TEXT, prompt="A", max_tokens=5, ignore_eos=True, stream=True, stream_options=options
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 5)
    assert (
        chunks[-2]["kvrelay"].keys()
        == asdict((await router.client.generate("A", Sampling(max_tokens=1))).trace).keys()
    )
