import asyncio
import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from kvrelay import Message, Sampling
from router_service.api.http.objects import BodyError
from router_service.api.responses.store import Store, Stored
from support.chats import HELLO, SHORT_TOOLS, chat
from support.cluster import until
from support.sdks import RESPONSES_TOOLS, openai_client, thinker

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def kinds(events):
    """With each run of deltas as one."""
    return [kind.removeprefix("response.") for kind, _ in itertools.groupby(each["type"] for each in events)]


def without_ids(response):
    return [{name: item[name] for name in item.keys() - {"id", "call_id"}} for item in response["output"]]


async def test_a_thought_and_calls_stream_in_openais_order_and_equal_the_whole_reply(cluster, templated):
    router, options = await thinker(cluster, templated["qwen_xml"])
    asked = chat(tools=SHORT_TOOLS, tool_choice="required", parallel_tool_calls=False)
    expected = await router.client.generate(asked, Sampling(max_tokens=400, **options))
    body = {"input": "Hi", "tools": RESPONSES_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    body |= {"max_output_tokens": 400, "reasoning": {"summary": "auto"}, **options}
    (_, whole), (_, events) = await router.post(PATH, **body), await router.post(PATH, **body, stream=True)

    thought, call = Response.model_validate(whole).output
    assert thought.content[0].text == thought.summary[0].text == expected.reasoning != ""
    assert [(call.name, call.arguments)] == [(each.name, each.arguments) for each in expected.tool_calls]
    assert 0 < whole["usage"]["output_tokens_details"]["reasoning_tokens"] < whole["usage"]["output_tokens"]

    assert [EVENT.validate_python(each).sequence_number for each in events] == list(range(len(events)))
    assert kinds(each for each in events if "summary" not in each["type"]) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *(
            "output_item.added",
            "function_call_arguments.delta",
            "function_call_arguments.done",
            "output_item.done",
        ),
        "completed",
    ]
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    for kind, text in [
        ("reasoning_summary_text", expected.reasoning),
        ("function_call_arguments", call.arguments),
    ]:
        assert "".join(each["delta"] for each in events if each["type"] == f"response.{kind}.delta") == text


async def test_text_that_runs_out_of_tokens_is_incomplete_and_may_have_logprobs(router):
    options = {"seed": 1, "logit_bias": {70: 8, 71: 8}, "top_k": 2}
    expected = await router.client.generate(chat(), Sampling(max_tokens=5, logprobs=2, **options))
    body = {
        "input": "Hi",
        "max_output_tokens": 5,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
    }
    _, events = await router.post(PATH, **body, **options, stream=True)
    assert kinds(events)[2:] == [
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "incomplete"),
    ]
    response = [EVENT.validate_python(each) for each in events][-1].response
    assert (response.output_text, response.incomplete_details.reason) == (expected.text, "max_output_tokens")
    scores = response.output[0].content[0].logprobs
    assert [each.logprob for each in scores] == [each.logprob for each in expected.logprobs]


async def test_a_previous_response_and_references_stand_for_the_items_themselves(cluster, templated):
    router, options = await thinker(cluster, templated["qwen_xml"])
    common = {"tools": RESPONSES_TOOLS, "extra_body": options | {"return_token_ids": True}}
    async with openai_client(router) as client:
        first = await client.responses.create(
            input="Hi", instructions="Gone.", tool_choice="required", **common
        )
        calls = [item for item in first.output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "Dry."} for each in calls
        ]
        question, common["max_output_tokens"] = {"role": "user", "content": "Hi"}, 1
        references = [{"type": "item_reference", "id": each.id} for each in first.output]
        del references[0]["type"]  # which OpenAI allows
        seconds = [
            await client.responses.create(input=[question, *first.output, *results], **common),
            await client.responses.create(input=[question, *references, *results], **common),
            await client.responses.create(input=results, previous_response_id=first.id, **common),
        ]
        assert [each.prompt_token_ids for each in seconds] == [seconds[0].prompt_token_ids] * 3
        _, text = await router.post("/detokenize", tokens=seconds[0].prompt_token_ids)
        assert [word in text["prompt"] for word in ("Dry.", calls[0].name, "Gone.")] == [True, True, False]

        assert await client.responses.retrieve(first.id) == first
        await client.responses.delete(first.id)
        unstored = await client.responses.create(input="Hi", store=False, **common)
        for gone in (first.id, unstored.id, seconds[0].output[0].id):
            with pytest.raises(openai.BadRequestError, match="is not stored here") as caught:
                await client.responses.create(input="Hi", previous_response_id=gone)
            assert (caught.value.param, caught.value.code) == (
                "previous_response_id",
                "previous_response_not_found",
            )
        with pytest.raises(openai.NotFoundError, match=r"input\[1\].id"):
            await client.responses.create(input=[question, *references])
        await client.responses.create(input="More", previous_response_id=seconds[2].id, **common)


async def test_a_call_names_its_namespace_and_a_hosted_call_stays_in_the_history(cluster, templated):
    router, options = await thinker(cluster, templated["qwen_json"])
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": RESPONSES_TOOLS}]
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "rain in Oslo"}}
    body = {
        "input": [*HELLO, search, *HELLO],
        "tools": tools,
        "tool_choice": {"type": "function", "name": "weather"},
    }
    _, reply = await router.post(PATH, **body, **options, return_token_ids=True)
    assert Response.model_validate(reply).output[-1].namespace == "sky"
    assert "rain in Oslo" in (await router.post("/detokenize", tokens=reply["prompt_token_ids"]))[1]["prompt"]


def test_a_full_store_drops_what_was_used_longest_ago():
    entry = Stored([Message(role="user", content="x" * 1000)], b"{}")
    store = Store(3 * entry.size())
    store.add(dict.fromkeys("abc", entry))
    store.response("a", "")
    store.add({"d": entry, "huge": Stored([Message(role="user", name="x" * 10**5)], b"{}")})
    assert [store.response(key, "") for key in "acd"] == [entry] * 3
    for key in ("b", "huge"):
        with pytest.raises(BodyError, match="only its own recent responses"):
            store.response(key, "")


async def test_a_schema_is_the_grpc_one(router):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    expected = await router.client.generate(chat(), Sampling(seed=1, json_schema=json.dumps(schema)))
    wanted = {"type": "json_schema", "name": "flag", "schema": schema, "strict": True}
    _, reply = await router.post(PATH, input="Hi", seed=1, text={"format": wanted, "verbosity": "low"})
    assert (Response.model_validate(reply).output_text, reply["text"]["format"]) == (expected.text, wanted)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "wizard", "content": "Hi"}]}, "input"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": "word " * 5000}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
    ],
)
async def test_a_bad_field_is_named(router, fields, param):
    status, reply = await router.post(PATH, **{"input": "Hi"} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


async def test_a_pod_that_stays_away_fails_the_response(cluster):
    decode = await cluster.pod("decode", kv_cache_tokens=32768)
    router, gate = await cluster.router(decode, failover_seconds=0.05), decode.hold_at(20)
    asking = asyncio.create_task(router.post(PATH, input="Hi", ignore_eos=True, stream=True))
    await until(lambda: router.router.monitor.token_gap.recent(asyncio.get_running_loop().time()))
    await decode.stop()
    gate.set()
    *_, error, failed = map(EVENT.validate_python, (await asking)[1])
    assert (error.type, failed.response.status, failed.response.error.code) == (
        "error",
        "failed",
        "server_error",
    )
