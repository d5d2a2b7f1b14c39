"""SmolLM3-3B, through OpenAI's client."""

import openai
import pytest

from kvrelay_core.checkpoint import open_checkpoint
from support.processes import Processes
from support.weather import ask_for_the_weather, complete

MODEL = "HuggingFaceTB/SmolLM3-3B"
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
QUESTION = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 500,
}

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    open_checkpoint(MODEL, weights=True)
    with Processes(tmp_path_factory.mktemp("smollm3")) as processes:
        server = processes.start("serve", MODEL, "--prefill-pods=0", "--kv-cache-tokens=4096")
        with openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none", timeout=1500) as client:
            yield client


@pytest.mark.parametrize("stream", [False, True])
def test_it_answers_at_once_with_thinking_off(client, stream):
    choice = complete(client, stream=stream, **QUESTION, **NO_THINKING)
    assert (choice.finish_reason, getattr(choice.message, "reasoning_content", None)) == ("stop", None)
    assert "Paris" in choice.message.content


def test_it_reasons_and_then_answers(client):
    choice = complete(client, stream=True, **QUESTION)
    assert choice.finish_reason == "stop"
    assert len(choice.message.reasoning_content) > 40
    assert "Paris" in choice.message.content
    assert "think>" not in choice.message.reasoning_content + choice.message.content


@pytest.mark.parametrize(
    ("stream", "options"), [(False, {}), (True, NO_THINKING)], ids=["thinking", "not thinking"]
)
def test_it_calls_a_tool_from_a_plain_request_and_uses_the_result(client, stream, options):
    ask_for_the_weather(client, MODEL, stream=stream, **options)
