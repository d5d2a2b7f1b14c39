import json
from typing import Literal

import openai
import pydantic
import pytest

from kvrelay import Client, Sampling
from support.checkpoints import ENGLISH, SMOLLM2

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM2, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture
def client(server):
    """It checks every reply against OpenAI's own types."""
    with openai.OpenAI(
        base_url=f"{server.url()}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM2).id] == [SMOLLM2]


def test_a_chat_streamed_and_not(client):
    whole = client.chat.completions.create(messages=QUESTION, logprobs=True, top_logprobs=2, **GREEDY)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    assert (
        "".join(entry.token for entry in choice.logprobs.content)
        == "The capital of France is Paris.<|im_end|>"
    )
    assert whole._request_id == whole.kvrelay["request_id"]

    *chunks, last = client.chat.completions.create(
        messages=QUESTION, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert (chunks[0].choices[0].delta.role, chunks[0].choices[0].delta.content) == ("assistant", "The")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (
        whole.usage.total_tokens,
        32,
    )


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI calls the route so
def test_a_completion_has_the_tokens_that_grpc_gives(client, server):
    options = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.9, "seed": 7}
    whole = client.completions.create(
        model=SMOLLM2, prompt=ENGLISH, extra_body={"return_token_ids": True}, **options
    )
    with Client(server.address()) as grpc_client:
        expected = grpc_client.generate(ENGLISH, Sampling(**options))
    assert (whole.choices[0].text, tuple(whole.choices[0].token_ids)) == (expected.text, expected.token_ids)
    assert (whole.kvrelay["placement"], expected.trace.placement) == ("remote", "local")
    # OpenAI's types have no room for the nulls that its own streams have.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    stream = lenient.completions.create(model=SMOLLM2, prompt=ENGLISH, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in stream) == expected.text


def test_a_schema_gives_a_parsed_object_with_the_help_of_drafts(client):
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    assert reply.choices[0].message.parsed == Capital(city="Paris")
    assert reply.kvrelay["accepted_tokens"]


def test_a_tool_is_called_and_its_result_goes_back(client):
    tools = [openai.pydantic_function_tool(Capital, name="look_up", description="Find facts about a city.")]
    options = GREEDY | {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "look_up"}}}
    with client.chat.completions.stream(messages=QUESTION, **options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Capital(city="Paris"))

    message = client.chat.completions.create(messages=QUESTION, **options).choices[0].message
    assert (message.content, json.loads(message.tool_calls[0].function.arguments)) == (
        None,
        {"city": "Paris"},
    )
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "It is Paris."}]
    reply = client.chat.completions.create(
        messages=messages, max_tokens=8, **options | {"tool_choice": "none"}
    )
    assert reply.choices[0].message.content
    assert not reply.choices[0].message.tool_calls


@pytest.mark.parametrize("stream", [False, True])
def test_errors_raise_the_clients_own_exceptions(client, stream):
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt-4", messages=QUESTION, stream=stream)
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="modalities") as caught:
        client.chat.completions.create(messages=QUESTION, modalities=["audio"], stream=stream, **GREEDY)
    assert caught.value.param == "modalities"
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(
            messages=[{"role": "user", "content": ENGLISH * 50}], stream=stream, **GREEDY
        )
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_responses_streamed_and_not_and_one_that_follows(client):
    whole = client.responses.create(input=QUESTION, **GREEDY)
    assert (whole.output_text, whole.status) == ("The capital of France is Paris.", "completed")
    with client.responses.stream(input=QUESTION, **GREEDY) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(pieces) == stream.get_final_response().output_text == whole.output_text
    parsed = client.responses.parse(
        input="Which city?", previous_response_id=whole.id, text_format=Capital, **GREEDY
    )
    assert isinstance(parsed.output_parsed, Capital)
    assert parsed.usage.input_tokens > whole.usage.total_tokens
