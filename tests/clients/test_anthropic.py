from typing import Literal

import anthropic
import pydantic
import pytest

from support.checkpoints import SMOLLM2
from support.sdks import STRICT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM2, "max_tokens": 16000, "extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url(), **STRICT) as client:
        yield client


def test_a_chat_streamed_and_not(client):
    whole = client.messages.create(messages=QUESTION, **GREEDY)
    assert (whole.content[0].text, whole.stop_reason) == ("The capital of France is Paris.", "end_turn")
    with client.messages.stream(messages=QUESTION, **GREEDY) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    counted = client.messages.count_tokens(model=SMOLLM2, messages=QUESTION)
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens


def test_a_begun_answer_is_continued(client):
    begun = {"role": "assistant", "content": "The capital of France is"}
    assert client.messages.create(messages=[*QUESTION, begun], **GREEDY).content[0].text == " Paris."


def test_a_structured_answer(client):
    reply = client.messages.parse(messages=QUESTION, output_format=Capital, **GREEDY)
    assert isinstance(reply.parsed_output, Capital)


def test_a_call_and_its_result(client):
    options = GREEDY | {
        "tools": [{"name": "visit", "input_schema": Capital.model_json_schema()}],
        "max_tokens": 60,
    }
    first = client.messages.create(
        messages=QUESTION, tool_choice={"type": "tool", "name": "visit"}, **options
    )
    (call,) = first.content
    assert (first.stop_reason, call.name, [*call.input]) == ("tool_use", "visit", ["city"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is Paris."}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    last = client.messages.create(messages=turns, tool_choice={"type": "none"}, **options | {"max_tokens": 5})
    assert last.content[0].text
