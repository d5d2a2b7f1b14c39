"""What a local MODEL and --tokenizer stand for."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from router_service.request.served_model import ServedModel
from support import checkpoints, gguf_files
from support.gguf_files import write_llama

UNKNOWN_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "new",
    "tokenizer.ggml.tokens": [f"t{index}" for index in range(400)],
    "tokenizer.ggml.token_type": None,
}


def served(model, tokenizer=None):
    return ServedModel(open_checkpoint(str(model), weights=False, tokenizer=tokenizer and str(tokenizer)))


def test_a_folder_stands_for_its_one_gguf_model_unless_it_is_a_checkpoints(tmp_path, tiny):
    first = write_llama(tmp_path / "m.gguf", split_max_tensors=6)
    write_llama(tmp_path / "mmproj-m.gguf")
    assert open_checkpoint(str(tmp_path), weights=True).path == first
    write_llama(tmp_path / "n.gguf")
    with pytest.raises(SetupError, match=f"several GGUF files; .*{first.name}, n.gguf"):
        open_checkpoint(str(tmp_path), weights=True)
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    assert open_checkpoint(str(tmp_path), weights=True).gguf is None
    (tmp_path / "model.safetensors").unlink()
    assert open_checkpoint(str(tmp_path), weights=False).gguf is None


def test_a_name_that_cannot_be_a_path_or_a_tokenizer_gets_one_line(tmp_path, tiny):
    for name in ("~no-such-user/x", "x" * 300):
        for model, tokenizer in ((name, None), (tiny, name)):
            with pytest.raises(SetupError, match=f"cannot look for {name}: ."):
                served(model, tokenizer)
    (tmp_path / "tokenizer.model").write_bytes(b"pieces")
    for path in (tmp_path, tmp_path / "tokenizer.model"):
        with pytest.raises(SetupError, match="has no tokenizer that kvrelay can read; --tokenizer is"):
            served(tiny, path)


def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub(tiny):
    with pytest.raises(SetupError, match=r"models/m\.gguf is not a folder or a file; MODEL"):
        served("models/m.gguf")
    with pytest.raises(SetupError, match=r"t\.json is not a folder or a file; --tokenizer"):
        served(tiny, "t.json")


@pytest.mark.parametrize(
    ("name", "template", "eos"),
    [("", checkpoints.TEMPLATE, (7, checkpoints.EOS)), ("tokenizer.json", gguf_files.TEMPLATE, (7,))],
)
def test_another_tokenizer_brings_its_template_if_it_has_one(tmp_path, tiny, name, template, eos):
    path = write_llama(tmp_path / "m.gguf", UNKNOWN_TOKENIZER | {"tokenizer.ggml.eos_token_id": 7})
    model = served(path, tiny / name)
    assert model.tokenize(checkpoints.ENGLISH) == served(tiny).tokenize(checkpoints.ENGLISH)
    assert (model.template.source, model.info.eos_token_ids) == (template, eos)


def test_a_file_with_no_vocabulary_stops_where_its_tokenizer_says(tmp_path, tiny):
    path = write_llama(
        tmp_path / "m.gguf",
        dict.fromkeys(gguf_files.VOCABULARY),
        {"token_embd.weight": np.ones((400, 64), np.float32)},
    )
    assert served(path, tiny).info.eos_token_ids == (served(tiny).tokenizer.token_id("<|end|>"),)


def test_safetensors_take_another_tokenizer_too(tmp_path, tiny):
    assert served(tiny, write_llama(tmp_path / "m.gguf")).tokenize("ab") == [1, 261]


def test_a_tokenizer_that_is_larger_than_the_model_is_refused(tmp_path, tiny):
    with pytest.raises(SetupError, match=r"--tokenizer is another model's: .* 320 tokens, .* has 265"):
        served(write_llama(tmp_path / "m.gguf"), tiny)


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        *(
            (name, True)
            for name in ("FSDPLlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel", "PeftModelForCausalLM")
        ),
        *(
            (name, False)
            for name in ("LlamaForSequenceClassification", "LlamaForCausalLMEagle3", "Qwen2Model")
        ),
    ],
)
def test_a_wrappers_class_runs_and_another_heads_does_not(tiny, tmp_path, name, runs):
    with contextlib.nullcontext() if runs else pytest.raises(SetupError, match=name):
        served(checkpoints.copy_with(tiny, tmp_path, architectures=[name]))


def test_an_adapter_and_a_trainers_output_folder_get_one_line(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "checkpoint-500")
    with pytest.raises(
        SetupError, match=r"has no config\.json; give one of the folders in it: checkpoint-500$"
    ):
        served(tmp_path)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "a/b"}')
    message = "checkpoint-500 has only an adapter for a/b; merge it"
    with pytest.raises(SetupError, match=message):
        open_checkpoint(str(folder), weights=True).weight_files()
    (folder / "config.json").unlink()
    with pytest.raises(SetupError, match=message):
        served(folder)


def test_a_chat_template_comes_from_a_file_as_editors_save_it_or_from_json_or_text(tiny, tmp_path):
    source = "{% for m in messages %}\n{{ m.content }}é\n{% endfor %}{{ eos_token }}"
    (tmp_path / "t.jinja").write_bytes((source + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": source}))
    for given in (tmp_path / "t.jinja", tmp_path / "t.json", source):
        model = ServedModel(
            open_checkpoint(str(tiny), weights=False, tokenizer=str(tiny), chat_template=str(given))
        )
        assert model.template.render([{"content": "Hi"}], {}) == "Hié\n<|end|>"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent", None, r"absent: No such file or directory \(--chat-template\)"),
        ("t.jinja", "{% if %}", r"cannot read the chat template in .*t\.jinja"),
        ("t.jinja", "", "t.jinja is no chat template"),
        ("t.jinja", "chatml", "is no chat template"),
        ("t.json", "{}", "must have one template as its chat_template"),
    ],
)
def test_a_bad_chat_template_is_named(tiny, tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        ServedModel(open_checkpoint(str(tiny), weights=False, chat_template=str(tmp_path / name)))


def test_a_context_may_be_shortened_but_not_stretched(tiny):
    assert ServedModel(open_checkpoint(str(tiny), weights=False, max_model_len=99)).info.context_length == 99
    with pytest.raises(SetupError, match="--max-model-len 32769 is more than the 32768 tokens"):
        open_checkpoint(str(tiny), weights=False, max_model_len=32769)
