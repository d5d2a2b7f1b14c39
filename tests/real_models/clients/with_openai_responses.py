import json

import openai
from exercise import FACTS, MODEL, QUESTION, SYSTEM, THINKING_SYSTEM, WEATHER, Person, get_weather, report

responses = openai.OpenAI().responses
TOOL = {
    "type": "function",
    "name": "get_weather",
    "description": get_weather.__doc__,
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def chat():
    return responses.create(model=MODEL, instructions=SYSTEM, input=QUESTION).output_text


def stream():
    with responses.stream(model=MODEL, instructions=SYSTEM, input=QUESTION) as events:
        return [event.delta for event in events if event.type == "response.output_text.delta"]


def tools():
    request = {"model": MODEL, "instructions": SYSTEM, "tools": [TOOL]}
    turn = {"input": WEATHER}
    for _ in range(4):
        response = responses.create(**request, **turn)
        results = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": get_weather(**json.loads(call.arguments)),
            }
            for call in response.output
            if call.type == "function_call"
        ]
        if not results:
            break
        turn = {"previous_response_id": response.id, "input": results}
    return response.output_text


def structured():
    return responses.parse(model=MODEL, instructions=SYSTEM, input=FACTS, text_format=Person).output_parsed


def thinking():
    with responses.stream(model=MODEL, instructions=THINKING_SYSTEM, input=QUESTION) as events:
        response = events.get_final_response()
    return response.output[0].content[0].text, response.output_text


report(chat, stream, tools, structured, thinking)
