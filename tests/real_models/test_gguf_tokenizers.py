"""GGUF tokenizers against llama.cpp's own program, which is built in build/llama.cpp if it is not there."""

import json
import random
import subprocess
from pathlib import Path

import pytest

from benchmarks.llama_cpp import LlamaCpp
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.gguf.pre_tokenizers import PRE_TOKENIZERS
from kvrelay_core.text_files import text_files_at
from kvrelay_core.tokenizer import load_tokenizer
from router_service.request.served_model import ServedModel
from support.checkpoints import SMOLLM2
from support.gguf_files import real_vocabulary, tokenizer_keys, write

pytestmark = pytest.mark.timeout(3600)

PEER = LlamaCpp(Path(__file__).parents[2] / "build/llama.cpp")
PIECES = [
    *("Hello", " world", "HTTPServer", "camelCase", "don't", "I'LL", "'Re", "aaaaaaa", "éÉ", "e\u0301", "ǅ"),
    *("Привет", "ЖУК", "नमस्ते", "สวัสดี", "你好世界", "こんにちは", "カタカナ", "안녕", "مرحبا", "🦙", "👩‍👩‍👧"),
    *(
        "1",
        "23",
        "4567890",
        "٣٤٥",
        "½",
        "...",
        "!?",
        "//\n",
        "$+<=>^~|`",
        "-----",
        "_",
        "▁",
        "€©",
        "。",
        "\\",
    ),
    *(" ", "  ", "   ", " " * 17, " " * 40, "\n", "\n\n", "\n" * 33, "\r\n", "\t", "x\u00a0", "x\u3000"),
    *("<s>", "</s>", "<0x41>", "<b>", "\ufeff"),
]


def assert_same_ids(path):
    tokenizer, rng = load_tokenizer(text_files_at(path)), random.Random(0)
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    text = "".join(rng.choice(added if added and rng.random() < 0.05 else PIECES) for _ in range(5000))
    command = [PEER.program("llama-tokenize"), "--model", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    assert tokenizer.encode(text).ids == json.loads(done.stdout)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "refact", "mpt"])
def test_released_vocabularies(name):
    assert_same_ids(real_vocabulary(name))


@pytest.fixture(scope="module")
def llama3():
    return tokenizer_keys(real_vocabulary("llama-bpe"))


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_pre_tokenizer_over_llama_3s_tokens(tmp_path, llama3, name):
    assert_same_ids(path := write(tmp_path / "v.gguf", llama3 | {"tokenizer.ggml.pre": name}))
    path.unlink()


def test_gemmas_tokens_as_gemma_3_stores_them(tmp_path):
    """With scores in place of merges, and runs of white space as tokens of the user's."""
    keys = tokenizer_keys(real_vocabulary("gemma-4"))
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    for token_id, token in enumerate(tokens):
        if token != "▁" and set(token) in ({"▁"}, {"\n"}, {"\t"}):
            tokens[token_id], types[token_id] = token.replace("▁", " "), 4
    scores = [-float(token_id) for token_id in range(len(tokens))]
    assert_same_ids(
        write(tmp_path / "v.gguf", keys | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores})
    )


def test_smollm2s_file_has_the_template_and_the_stop_tokens_of_its_folder():
    folder = open_checkpoint(SMOLLM2, weights=True)
    assert_same_ids(path := PEER.weights(folder, "bf16"))
    ours, theirs = ServedModel(open_checkpoint(str(path), weights=False)), ServedModel(folder)
    assert ours.template.source == theirs.template.source
    assert {*ours.info.eos_token_ids} >= {*theirs.info.eos_token_ids}
