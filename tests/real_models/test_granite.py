"""Granite 3.1 1B-A400M, through the default split."""

import openai
import pytest
from transformers import AutoTokenizer

from kvrelay import Client, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from support.checkpoints import ENGLISH
from support.oracle import tokens_of_transformers
from support.processes import Processes
from support.weather import ask_for_the_weather

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def folder():
    return open_checkpoint(MODEL, weights=True).folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("granite")) as processes:
        yield processes.start("serve", MODEL, "--dtype=float32", "--kv-cache-tokens=4096")


def test_greedy_tokens_equal_transformers_in_float32(server, folder):
    chat = [{"role": "user", "content": f"Sum this up.\n\n{ENGLISH}"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)[
        "input_ids"
    ]
    with Client(server.address()) as client:
        answer = client.generate(chat, Sampling(temperature=0, max_tokens=64, ignore_eos=True))
    assert (answer.trace.placement, answer.usage.prompt_tokens) == ("remote", len(prompt))
    assert answer.token_ids == tokens_of_transformers(folder, prompt, 64)


def test_it_calls_a_tool_and_uses_the_result(server):
    with openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none") as client:
        ask_for_the_weather(client, MODEL, stream=True)
