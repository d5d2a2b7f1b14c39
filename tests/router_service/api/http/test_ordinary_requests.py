"""A request as a real client sends it gets the answer of the same request written cleanly."""

import inspect
import logging

from anthropic.resources.beta.messages import Messages
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.resources.chat import Completions
from openai.resources.responses import Responses
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from router_service.api.anthropic import requests as anthropic
from router_service.api.http.objects import BodyError
from router_service.api.openai import requests as openai
from router_service.api.openai.bodies import ChatBody
from router_service.api.responses import requests as responses
from router_service.api.responses.store import Store
from support.chats import CHAT, HELLO, TEXT
from support.checkpoints import random_prompt
from support.sdks import CHAT_TOOLS, FUNCTIONS, thinker


def said(content, role="user", **others):
    return {"role": role, "content": content, **others}


def history(content, **others):
    return {"messages": [*HELLO, said(content, "assistant", **others), said("More")]}


def exchange(result, arguments='{"city": "Ås"}', **others):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}} | others
    turns = [*HELLO, said(None, "assistant", tool_calls=[call]), said(result, "tool", tool_call_id="c")]
    return {"messages": turns, "tools": CHAT_TOOLS}


CACHED = {"cache_control": {"type": "ephemeral"}}
ONLY_NOW = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather_now"}}]}
# Each request, and its clean form.
PAIRS = [
    ({"verbosity": "medium", "a_field_of_next_year": {"a": 1}, "prompt_id": 7, "user": 5}, {}),
    ({"stop": "", "bad_words": [], "typical_p": 1.0, "echo": False, "documents": [], "tools": []}, {}),
    ({"top_p": 0}, {"temperature": 0}),
    ({"top_k": 40.0, "max_tokens": 6.0, "seed": 1.0, "n": 1.0}, {"top_k": 40}),
    ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
    ({"tools": [each | CACHED for each in CHAT_TOOLS]}, {"tools": CHAT_TOOLS}),
    ({"messages": [said("Hi", id="m1", type="text", timestamp=5)]}, {}),
    ({"messages": [said([{"type": "input_text", "text": "Hi", **CACHED}])]}, {}),
    ({"messages": [said(["a", {"text": "b"}])]}, {"messages": [said("a\nb")]}),
    ({"messages": [said({"type": "text", "text": "Hi"})]}, {}),
    ({"messages": [said([{"type": "document", "source": {"type": "text", "data": "Hi"}}])]}, {}),
    ({"messages": [said(None)]}, {"messages": [said("")]}),
    (history([{"type": "refusal", "refusal": "No."}]), history("No.")),
    (history(None, refusal="No.", audio=None, annotations=[]), history("No.")),
    (
        history([{"type": "output_text", "text": "A"}, {"type": "redacted_thinking", "data": "x"}]),
        history("A"),
    ),
    (history([{"type": "thinking", "thinking": "T", "signature": "x"}, "A"]), history("A", reasoning="T")),
    ({"enable_thinking": False}, {"reasoning_effort": "none"}),
    ({"think": False}, {"reasoning_effort": "none"}),
    ({"thinking": {"type": "disabled"}, "tool_choice": {"type": "auto"}}, {"reasoning_effort": "none"}),
    ({"messages": [said([None, {"text": "Hi", **CACHED}])]}, {}),
    ({"messages": [said([{"type": "text", "text": "Hi", "source": "user"}])]}, {}),
    (exchange([{"type": "file", "name": "a"}]), exchange('[{"type": "file", "name": "a"}]')),
    (exchange("Dry.", function=None, name="weather", args={"city": "Ås"}), exchange("Dry.")),
    (exchange(None), exchange("")),
    (exchange({"sky": "blå"}), exchange('{"sky": "blå"}')),
    (exchange([1, 2]), exchange("[1, 2]")),
    (exchange("Dry.", {"city": "Ås"}, index=0, extra_content={"a": 1}), exchange("Dry.")),
    (
        {"tools": CHAT_TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_NOW}},
        {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather_now"}}},
    ),
    (
        {"response_format": {"type": "json_object", "schema": {"enum": ["a", "b"]}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["a", "b"]}}}},
    ),
]


async def test_an_ordinary_request_gets_the_clean_ones_tokens(cluster, templated, caplog):
    router, _ = await thinker(cluster, templated["qwen_json"])
    caplog.set_level(logging.INFO, "router_service")

    async def tokens(fields):
        plain = {"messages": HELLO, "seed": 1, "max_tokens": 6, "return_token_ids": True}
        status, reply = await router.post(CHAT, **plain | fields)
        assert status == 200, reply
        return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]

    for ordinary, clean in PAIRS:
        assert await tokens(ordinary) == await tokens(clean), ordinary
    names = [each.fields["name"] for each in caplog.records if each.message.startswith("Passing over")]
    assert len(names) == len(set(names))
    assert {"verbosity", "cache_control", "id", "redacted_thinking"} <= set(names)


async def test_the_older_functions_get_a_reply_in_their_own_form_that_can_be_sent_back(cluster, templated):
    router, options = await thinker(cluster, templated["qwen_json"])
    named = {"type": "function", "function": {"name": "weather"}}
    _, expected = await router.post(CHAT, messages=HELLO, tools=CHAT_TOOLS, tool_choice=named, **options)
    (call,) = expected["choices"][0]["message"]["tool_calls"]
    body = {"messages": HELLO, "functions": FUNCTIONS, "function_call": {"name": "weather"}, **options}
    (choice,) = ChatCompletion.model_validate((await router.post(CHAT, **body))[1]).choices
    assert (choice.message.function_call.model_dump(), choice.finish_reason) == (
        call["function"],
        "function_call",
    )
    chunks = map(ChatCompletionChunk.model_validate, (await router.post(CHAT, **body, stream=True))[1])
    pieces = [piece for chunk in chunks if (piece := chunk.choices[0].delta.function_call)]
    assert "".join(each.arguments for each in pieces) == call["function"]["arguments"]

    older = [*HELLO, choice.message.model_dump(), said("Dry.", "function", name="weather")]
    newer = [*HELLO, expected["choices"][0]["message"], said("Dry.", "tool", tool_call_id=call["id"])]
    assert await router.post("/tokenize", messages=older, functions=FUNCTIONS) == await router.post(
        "/tokenize", messages=newer, tools=CHAT_TOOLS
    )


async def test_a_prompt_that_fills_the_context_is_scored_and_a_longer_one_can_be_truncated(cluster):
    router = await cluster.router(await cluster.pod("decode", kv_cache_tokens=64))
    prompt = list(random_prompt(router.router.model_info().context_length))
    body = {"echo": True, "logprobs": 1, "max_tokens": 0}
    _, whole = await router.post(TEXT, prompt=prompt, **body)
    _, cut = await router.post(TEXT, prompt=[9, 9, *prompt], truncate_prompt_tokens=len(prompt), **body)
    assert len(whole["choices"][0]["logprobs"]["token_logprobs"]) == len(prompt)
    assert cut["choices"] == whole["choices"]


def test_no_keyword_of_an_sdk_is_taken_for_a_typo():
    for kind, create in [
        (ChatBody, Completions.create),
        (responses.ResponsesBody, Responses.create),
        (anthropic.MessagesBody, Messages.create),
    ]:
        others = inspect.signature(create).parameters.keys() - kind.model_fields.keys()
        assert len(others) > 5
        assert [name for name in others if "did you mean" in (kind.objection(name, "x") or "")] == []


MARK = "MARK"
KINDS = ["text", "input_text", "refusal", "thinking", "document", "search_result", "tool_use", "tool_result"]
KINDS += ["tool_reference", "server_tool_use", "file", "image", None]
FIELDS = ["text", "value", "refusal", "thinking", "content", "source", "document", "input", "title"]
# One field has the mark. Only its own server could show a thought that has none of the usual fields.
PARTS = st.recursive(
    st.just(MARK),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.builds(
            lambda kind, name, value: {"type": kind, name: value},
            st.sampled_from(KINDS),
            st.sampled_from(FIELDS),
            inner,
        ).filter(lambda part: part["type"] != "thinking" or part.keys() & {"text", "thinking", "content"})
    ),
    max_leaves=3,
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["user", "assistant", "tool"]),
    st.sampled_from(["content"] * 6 + ["parts", "output"]),
    PARTS,
)
def test_any_content_reaches_the_router_or_is_refused_by_name_on_every_route(role, field, content):
    turns = [*HELLO, {"role": role, field: content}]

    def as_responses():
        body = responses.ResponsesBody.read({"input": turns})
        return responses.chat(body, responses.conversation(body, Store()))

    for read in (
        lambda: openai.chat(ChatBody.read({"messages": turns})),
        lambda: anthropic.chat(anthropic.MessagesBody.read({"messages": turns})),
        as_responses,
    ):
        try:
            outcome = repr(read().messages).count(MARK) == repr(content).count(MARK)
        except BodyError as error:
            outcome = error.param.startswith(("messages[1]", "input[1]"))
        assert outcome
