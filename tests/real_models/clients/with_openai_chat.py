import json

import openai
from exercise import FACTS, MODEL, QUESTION, THINKING_SYSTEM, WEATHER, Person, get_weather, messages, report
from pydantic import BaseModel

completions = openai.OpenAI().chat.completions


class Place(BaseModel):
    city: str


def chat():
    return completions.create(model=MODEL, messages=messages(QUESTION)).choices[0].message.content


def stream():
    with completions.stream(model=MODEL, messages=messages(QUESTION)) as events:
        return [event.delta for event in events if event.type == "content.delta"]


def tools():
    tool = openai.pydantic_function_tool(Place, name="get_weather", description=get_weather.__doc__)
    history = messages(WEATHER)
    for _ in range(4):
        message = completions.create(model=MODEL, messages=history, tools=[tool]).choices[0].message
        if not message.tool_calls:
            break
        history.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def structured():
    reply = completions.parse(model=MODEL, messages=messages(FACTS), response_format=Person)
    return reply.choices[0].message.parsed


def thinking():
    with completions.stream(model=MODEL, messages=messages(QUESTION, THINKING_SYSTEM)) as events:
        message = events.get_final_completion().choices[0].message
    return message.reasoning, message.content


report(chat, stream, tools, structured, thinking)
