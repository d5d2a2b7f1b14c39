import asyncio
import itertools
import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

import kvrelay
from kvrelay import Sampling
from kvrelay_core.access import Guard
from support.chats import HELLO, NO_THINKING, SHORT_TOOLS, chat
from support.checkpoints import ENGLISH
from support.cluster import until
from support.sdks import ANTHROPIC_TOOLS, anthropic_client, thinker

PATH = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


async def test_a_thought_and_calls_are_grpcs_whether_streamed_or_not(cluster, templated):
    router, options = await thinker(cluster, templated["qwen_xml"])
    asked = chat(tools=SHORT_TOOLS, tool_choice="required")
    expected = await router.client.generate(asked, Sampling(max_tokens=400, **options))
    body = {
        "model": str(templated["qwen_xml"]),
        "messages": HELLO,
        "max_tokens": 400,
        "tools": ANTHROPIC_TOOLS,
    }
    body |= {"tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    async with anthropic_client(router) as client:
        whole = await client.messages.create(**body, extra_body=options)
        async with client.messages.stream(**body, extra_body=options) as stream:
            streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thought, *calls = message.content
        assert (thought.thinking, bool(thought.signature), message.stop_reason) == (
            expected.reasoning,
            True,
            "tool_use",
        )
        assert [(each.name, each.input) for each in calls] == [
            (each.name, json.loads(each.arguments)) for each in expected.tool_calls
        ]
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == expected.usage.prompt_tokens
        assert usage.output_tokens == expected.usage.completion_tokens
    assert whole._request_id == whole.kvrelay["request_id"]

    _, events = await router.post(PATH, **body, **options, stream=True)
    kinds = [kind for kind, _ in itertools.groupby(EVENT.validate_python(each).type for each in events)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds == ["message_start", *block * len(whole.content), "message_delta", "message_stop"]

    body["max_tokens"] = expected.usage.completion_tokens - 12
    cut = Message.model_validate((await router.post(PATH, **body, **options))[1])
    assert cut.stop_reason == "max_tokens"
    assert (await router.metrics())("kvrelay_router_requests_total", api="anthropic", outcome="finished") == 4


async def test_thinking_can_be_turned_off_and_a_last_turn_of_the_assistant_is_continued(cluster, templated):
    router, _ = await thinker(cluster, templated["qwen_json"])
    turns = [*HELLO, {"role": "assistant", "content": "Well,"}]
    begun = kvrelay.Chat(messages=[kvrelay.Message(**each) for each in turns], continue_final_message=True)
    for body, same in [
        ({"messages": HELLO, "thinking": {"type": "disabled"}}, chat(template_kwargs=NO_THINKING)),
        ({"messages": turns}, begun),
        ({"messages": [*HELLO, {"role": "assistant", "content": ""}]}, chat()),
    ]:
        _, reply = await router.post(PATH, **body, max_tokens=1, return_token_ids=True)
        assert reply["prompt_token_ids"] == await router.client.tokenize(same)


async def test_a_stop_sequence_is_named_and_only_here_is_max_tokens_cut_to_fit(cluster):
    router = await cluster.router(await cluster.pod("decode", kv_cache_tokens=64))
    body = {"messages": HELLO, "max_tokens": 64000, "logit_bias": {70: 100}}
    _, stopped = await router.post(PATH, **body, stop_sequences=["eee"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "eee")
    assert stopped["content"] == [{"type": "text", "text": ""}]
    _, full = await router.post(PATH, **body)
    assert (full["stop_reason"], sum(full["usage"].values())) == (
        "max_tokens",
        router.router.model_info().context_length,
    )
    assert (await router.post("/v1/chat/completions", **body))[0] == 400


async def test_errors_have_anthropics_shape_and_the_key_may_come_as_x_api_key(cluster):
    router = await cluster.router(await cluster.pod("decode"), guard=Guard(["key"]))
    body = {"model": str(cluster.folder), "messages": HELLO, "max_tokens": 1}
    picture = {"type": "image", "source": {"type": "url", "url": "data:,"}}
    for key, fields, status, kind, words in [
        ("wrong", {}, 401, "authentication_error", "API key"),
        ("key", {"model": "claude"}, 404, "not_found_error", "is not served here"),
        ("key", {"messages": []}, 400, "invalid_request_error", "messages is empty"),
        (
            "key",
            {"messages": [{"role": "user", "content": [picture]}]},
            400,
            "invalid_request_error",
            '"image"',
        ),
        (
            "key",
            {"messages": [{"role": "user", "content": ENGLISH * 99}]},
            400,
            "invalid_request_error",
            "prompt has",
        ),
        (
            "key",
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            400,
            "invalid_request_error",
            "tools[0].type",
        ),
        (
            "key",
            {"tool_choice": {"type": "tool", "name": "f"}},
            400,
            "invalid_request_error",
            "tool_choice asks",
        ),
    ]:
        async with anthropic_client(router, api_key=key) as client:
            with pytest.raises(anthropic.APIStatusError) as caught:
                await client.messages.create(**body | fields)
        reply = ErrorResponse.model_validate(caught.value.body)
        assert (caught.value.status_code, reply.error.type, reply.request_id) == (
            status,
            kind,
            caught.value.request_id,
        )
        assert words in reply.error.message
    async with anthropic_client(router, api_key="key") as client:
        assert (await client.messages.create(**body)).usage.output_tokens == 1
        assert [each.id async for each in client.models.list()] == [body["model"]]


async def test_a_pod_that_stays_away_is_an_error_in_the_stream(cluster):
    decode = await cluster.pod("decode")
    router = await cluster.router(decode, failover_seconds=0.05)
    decode.hold_at(20)
    body = {
        "model": str(cluster.folder),
        "messages": HELLO,
        "max_tokens": 99,
        "extra_body": {"ignore_eos": True},
    }
    async with anthropic_client(router) as client, client.messages.stream(**body) as stream:
        reading = asyncio.create_task(stream.get_final_message())
        await until(lambda: decode.is_held)
        await decode.stop()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            await reading


async def test_the_sdks_tool_runner_sends_whole_conversations(cluster, templated):
    @anthropic.beta_async_tool
    async def look():
        """Says what the sky is like."""
        return "Dry."

    router, options = await thinker(cluster, templated["qwen_json"])
    body = {"model": str(templated["qwen_json"]), "messages": HELLO, "max_tokens": 400, "tools": [look]}
    body |= {
        "tool_choice": {"type": "tool", "name": "look"},
        "extra_body": options | {"return_token_ids": True},
    }
    async with anthropic_client(router) as client:
        first, second = [each async for each in client.beta.messages.tool_runner(**body, max_iterations=2)]
    assert second.prompt_token_ids[: len(first.prompt_token_ids)] == first.prompt_token_ids
    assert "Dry." in (await router.post("/detokenize", tokens=second.prompt_token_ids))[1]["prompt"]
