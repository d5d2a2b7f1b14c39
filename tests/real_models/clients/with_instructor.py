"""It has no loop of tool calls: a structured answer is its one call."""

import instructor
from exercise import FACTS, MODEL, QUESTION, Person, messages, report

client = instructor.from_provider(f"openai/{MODEL}")


def chat():
    return client.create(messages=messages(QUESTION), response_model=None).choices[0].message.content


def structured():
    return client.create(messages=messages(FACTS), response_model=Person)


def structured_stream():
    return list(client.create_partial(messages=messages(FACTS), response_model=Person))


report(chat, structured, structured_stream)
