import json

import aiohttp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvrelay_core.errors import InvalidRequestError
from router_service.api.openai import requests
from router_service.api.openai.bodies import ChatBody, CompletionBody
from support.chats import CHAT, HELLO, TEXT, served
from support.grammars import checked

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_BODIES = [
    (CHAT, {"messages": None}, "messages", "is required"),
    (CHAT, {"messages": []}, "messages", "is empty"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]", "should be an object"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0]", "has no content"),
    (CHAT, {"messages": IMAGE}, "messages[0].content", '"image_url"; only text'),
    (CHAT, {"temperature": "hot"}, "temperature", 'valid number, not "hot"'),
    (CHAT, {"temperature": -1}, "temperature", "from 0 to 100"),
    (CHAT, {"temprature": 1}, "temprature", "not supported"),
    (CHAT, {"maxTokens": 1}, "maxTokens", "did you mean max_tokens?"),
    (CHAT, {"max_output_tokens": 1}, "max_output_tokens", "not supported on this route"),
    (CHAT, {"bad_words": ["cat"]}, "bad_words", "not supported"),
    (CHAT, {"top_k": 40.5}, "top_k", "valid integer"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages", "messages[0].role"),
    (CHAT, {"messages": HELLO * 10_001}, "messages", "the limit is"),
    (CHAT, {"best_of": 3}, "best_of", "supported only as 1"),
    (CHAT, {"max_completion_tokens": -(10**30)}, "max_completion_tokens", "from 0 to"),
    (CHAT, {"seed": 2**63}, "seed", "from"),
    (CHAT, {"top_k": 2**31}, "top_k", "below"),
    (CHAT, {"n": True}, "n", "valid integer"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
    (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat", "token id"),
    (CHAT, {"cache_salt": "x" * 2000}, "cache_salt", "1024 characters"),
    (CHAT, {"tool_choice": "any"}, "tool_choice", "auto, none, required"),
    (
        CHAT,
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        "tool_choice",
        "not among the tools",
    ),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
    (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "can't set tools"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "takes json_schema"),
    (CHAT, {"guided_json": {"type": "cat"}}, "guided_json", "Invalid type: cat"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "both set"),
    (CHAT, {"structured_outputs": {"grammar": "start: 'a'"}}, "structured_outputs.grammar", "not supported"),
    (TEXT, {"prompt": []}, "prompt", "is empty"),
    (TEXT, {"prompt": [1.5]}, "prompt", "should be text"),
    (TEXT, {"prompt": ["A", [10**12]]}, "prompt", "token id 1000000000000"),
    (TEXT, {"prompt": ["A"] * 600, "n": 2}, "prompt", "limit is 1024"),
    (TEXT, {"echo": True, "logprobs": 1, "prompt_logprobs": -1}, "prompt_logprobs", "from 0 to 20"),
    (TEXT, {"suffix": "end"}, "suffix", 'only as ""'),
    (TEXT, {"max_tokens": -2}, "max_tokens", "from 0 to"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_bad_field_gets_a_400_that_names_it(router, cluster, stream):
    for path, fields, param, reason in BAD_BODIES:
        body = ({"messages": HELLO} if path == CHAT else {"prompt": "A"}) | fields
        status, reply = await router.post(path, **body, stream=stream)
        error = reply["error"]
        assert (status, error["type"], error["param"], error["code"]) == (
            400,
            "invalid_request_error",
            param,
            None,
        )
        assert param in error["message"]
        assert reason in error["message"]
    assert (await router.metrics())("kvrelay_router_requests_total", outcome="invalid") == len(BAD_BODIES)
    await cluster.idle()


async def test_other_errors_have_the_same_shape_and_their_own_status(router):
    long = json.dumps({"prompt": [5] * 5000})
    for method, path, data, status, code in [
        ("POST", TEXT, '{"prompt": "A", "model": "gpt"}', 404, "model_not_found"),
        ("GET", "/v1/models/a/b", None, 404, "model_not_found"),
        ("POST", TEXT, '{"prompt": "A", "max_tokens": 4096}', 400, "context_length_exceeded"),
        ("POST", TEXT, long, 400, "context_length_exceeded"),
        ("POST", TEXT, '{"prompt": "A", "guided_json": {"$ref": "#"}, "stream": true}', 400, None),
        *(
            ("POST", TEXT, text, 400, None)
            for text in ["", "[]", "[" * 9999, b"\xff", '{"prompt": "\\ud800"}']
        ),
        ("POST", "/v1/embeddings", "{}", 404, None),
        ("GET", CHAT, None, 405, None),
    ]:
        async with aiohttp.request(method, f"http://{router.addresses.http}{path}", data=data) as response:
            error = (await response.json())["error"]
        assert (response.status, error["code"], set(error)) == (
            status,
            code,
            {"message", "type", "param", "code"},
        )


WORDS = ["type", "object", "string", "properties", "required", "enum", "const", "anyOf", "$ref", "$defs"]
WORDS += ["#/$defs/a", "a", "function", "name", "parameters", "strict", "role", "content", "text", "schema"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
)


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([ChatBody, CompletionBody]),
    st.dictionaries(st.sampled_from([*ChatBody.model_fields, "prompt"]), JSON, max_size=1),
    st.dictionaries(st.sampled_from(WORDS), JSON, max_size=2),
    JSON,
)
def test_any_body_is_taken_or_refused_and_never_crashes(xml_model, kind, fields, schema, parameter):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": parameter}} | schema}}]
    given = (
        {"messages": HELLO, "tools": tools, "tool_choice": "required"}
        if kind is ChatBody
        else {"prompt": "A"}
    )
    try:
        body = kind.read(given | fields)
        request = xml_model.prepare(requests.prompts(body)[0], requests.sampling(body), 4096)
        checked(request)
    except InvalidRequestError as error:
        message = str(error)
    else:
        message = None
        assert request.token_ids
    assert message != ""


@pytest.fixture(scope="module")
def xml_model(templated):
    return served(templated["qwen_xml"])
