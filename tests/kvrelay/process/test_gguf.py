"""A GGUF model behind the real commands."""

import json

import openai

from support.checkpoints import ENGLISH
from support.gguf_files import real_vocabulary, tokenizer_keys, write_llama
from support.hub import REPOSITORY, Hub

SCHEMA = {
    "type": "object",
    "properties": {"é 🦙": {"enum": ["one two", "三"]}},
    "required": ["é 🦙"],
    "additionalProperties": False,
}


def ask_for_json(server, model):
    client = openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none")
    assert [each.id for each in client.models.list()] == [model]
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    messages = [{"role": "user", "content": ENGLISH[:300]}]
    reply = client.chat.completions.create(
        model=model, messages=messages, response_format=shape, temperature=0
    )
    assert reply.choices[0].finish_reason == "stop"
    assert json.loads(reply.choices[0].message.content)["é 🦙"] in ("one two", "三")


def test_a_split_file_from_the_hub_chats_under_a_grammar(processes, tmp_path):
    vocabulary = tokenizer_keys(real_vocabulary("llama-spm"))
    write_llama(tmp_path / "hub/m-F32.gguf", vocabulary, split_max_tensors=6)
    with Hub(tmp_path / "hub") as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        server = processes.start(
            "serve", f"{REPOSITORY}:F32", "--prefill-pods=0", env=env | {"NO_PROXY": "*"}
        )
        ask_for_json(server, f"{REPOSITORY}:F32")


def test_another_tokenizer_reaches_the_router_and_the_pods_grammars(processes, tmp_path, tiny):
    unknown = {"model": "t5", "tokens": [*map(str, range(320))], "token_type": None, "eos_token_id": 1}
    write_llama(tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value for key, value in unknown.items()})
    pod = processes.start("decode", "m.gguf", "--threads=1", env={"KVRELAY_TOKENIZER": str(tiny)})
    ask_for_json(
        processes.start("router", "m.gguf", f"--decode={pod.address()}", f"--tokenizer={tiny}"), "m.gguf"
    )
