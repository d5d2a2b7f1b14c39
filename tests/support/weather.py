"""A round of tool use with a real model, as an OpenAI client sends it."""

import json

TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def complete(client, *, stream, **request):
    if not stream:
        return client.chat.completions.create(temperature=0, **request).choices[0]
    with client.chat.completions.stream(temperature=0, **request) as events:
        return events.get_final_completion().choices[0]


def ask_for_the_weather(client, model, *, stream, **options):
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    request = {
        "model": model,
        "messages": messages,
        "tools": [TOOL],
        "max_tokens": 600,
        "stream": stream,
    } | options
    choice = complete(client, **request)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    messages.append(
        choice.message.model_dump(
            include={
                "role": True,
                "content": True,
                "tool_calls": {0: {"id": True, "type": True, "function": {"name", "arguments"}}},
            }
        )
    )
    messages.append(
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "overcast"}'}
    )
    choice = complete(client, **request)
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "17" in choice.message.content
