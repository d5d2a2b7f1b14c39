"""One conversation gives the same tokens over gRPC, chat completions, Responses and Messages."""

import json

import pytest

from kvrelay import Chat, Message, Sampling, ToolCall
from support.chats import CHAT, SHORT_TOOLS
from support.sdks import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS

INPUTS = {"call_1": {"city": "Ås", "unit": "C"}, "call_2": {"city": "Rome", "unit": "CC"}}
CALLS = [ToolCall(id=key, name="weather", arguments=json.dumps(value)) for key, value in INPUTS.items()]
RESULTS = {"call_1": "Dry.", "call_2": "Wet."}


def user(content):
    return {"role": "user", "content": content}


def part(kind, text):
    return {"type": kind, "text": text}


OURS = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Hi"),
    Message(role="assistant", content="Hello."),
    Message(role="user", content="Weather?"),
    Message(role="assistant", reasoning="Two places.", content="Looking.", tool_calls=CALLS),
    *(Message(role="tool", content=text, tool_call_id=key) for key, text in RESULTS.items()),
]
OPENING = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("Weather?")]
BODIES = {
    CHAT: {
        "tools": CHAT_TOOLS,
        "max_tokens": 24,
        "messages": [
            {"role": "developer", "content": "Be brief."},
            *OPENING,
            {
                "role": "assistant",
                "reasoning_content": "Two places.",
                "content": "Looking.",
                "tool_calls": [
                    {"id": each.id, "function": {"name": each.name, "arguments": each.arguments}}
                    for each in CALLS
                ],
            },
            *({"role": "tool", "tool_call_id": key, "content": text} for key, text in RESULTS.items()),
        ],
    },
    "/v1/responses": {
        "tools": RESPONSES_TOOLS,
        "max_output_tokens": 24,
        "instructions": "Be brief.",
        "input": [
            *OPENING,
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [],
                "content": [part("reasoning_text", "Two places.")],
            },
            {"type": "message", "role": "assistant", "content": [part("output_text", "Looking.")]},
            *(
                {"type": "function_call", "call_id": each.id, "name": each.name, "arguments": each.arguments}
                for each in CALLS
            ),
            *(
                {"type": "function_call_output", "call_id": key, "output": text}
                for key, text in RESULTS.items()
            ),
        ],
    },
    "/v1/messages": {
        "tools": ANTHROPIC_TOOLS,
        "max_tokens": 24,
        "system": [part("text", "Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            *OPENING,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Two places.", "signature": "x"},
                    part("text", "Looking."),
                    *(
                        {"type": "tool_use", "id": key, "name": "weather", "input": INPUTS[key]}
                        for key in INPUTS
                    ),
                ],
            },
            user([{"type": "tool_result", "tool_use_id": key, "content": RESULTS[key]} for key in RESULTS]),
        ],
    },
}


@pytest.mark.parametrize("family", ["qwen_xml", "harmony", "mistral_ids"])
async def test_every_api_reads_the_same_prompt_and_gives_the_same_tokens(cluster, templated, family):
    folder = templated[family]
    router = await cluster.router(await cluster.pod("decode", folder=folder), folder=folder)
    chat, options = Chat(messages=OURS, tools=SHORT_TOOLS), {"seed": 1, "temperature": 0.8, "top_k": 30}
    prompt = await router.client.tokenize(chat)
    expected = await router.client.generate(chat, Sampling(max_tokens=24, **options))
    for path, body in BODIES.items():
        status, reply = await router.post(path, **body, **options, return_token_ids=True)
        assert (status, reply["prompt_token_ids"]) == (200, prompt), path
        assert tuple(reply.get("choices", [reply])[0]["token_ids"]) == expected.token_ids, path

    counts = {"/v1/messages/count_tokens": "/v1/messages", "/v1/responses/input_tokens": "/v1/responses"}
    for path, body_of in counts.items():
        assert (await router.post(path, **BODIES[body_of]))[1]["input_tokens"] == len(prompt)
    assert (await router.post("/tokenize", **BODIES[CHAT]))[1]["tokens"] == prompt
