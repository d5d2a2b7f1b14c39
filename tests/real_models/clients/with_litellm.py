import functools
import json

from exercise import FACTS, MODEL, QUESTION, WEATHER, Person, get_weather, messages, report

# After `exercise`, whose hook must be there first: importing it is enough to make it call home.
import litellm  # isort: skip

complete = functools.partial(litellm.completion, model=f"openai/{MODEL}")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": PARAMETERS}


def chat():
    return complete(messages=messages(QUESTION)).choices[0].message.content


def stream():
    return [
        chunk.choices[0].delta.content or "" for chunk in complete(messages=messages(QUESTION), stream=True)
    ]


def tools():
    history = messages(WEATHER)
    for _ in range(4):
        message = (
            complete(messages=history, tools=[{"type": "function", "function": FUNCTION}]).choices[0].message
        )
        if not message.tool_calls:
            break
        history.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            history.append(
                {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result}
            )
    return message.content


def structured():
    reply = complete(messages=messages(FACTS), response_format=Person)
    return Person.model_validate_json(reply.choices[0].message.content)


report(chat, stream, tools, structured)
