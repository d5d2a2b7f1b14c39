"""Tokenizers that are made from GGUF files, against the ids that llama.cpp has recorded for them."""

import contextlib
import io
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.pre_tokenizers import PRE_TOKENIZERS
from kvrelay_core.tokenizer import Tokenizer
from router_service.request.served_model import ServedModel
from support.checkpoints import ENGLISH
from support.gguf_files import TOKENS, VOCABULARY, real_vocabulary, write, write_llama

SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = ["Привет, мир 你好 नमस्ते 🦙👩‍👩‍👧", "  1234567   x\n\n\ty  ", "I'LL don't HTTPServer/a.b"]


def tokenizer_of(path):
    return Tokenizer(Checkpoint("", Path(), {}, tokenizer=path))


def served(folder, changes):
    return ServedModel(open_checkpoint(str(write_llama(folder / "m.gguf", changes)), weights=False))


def with_tokens(types):
    """Changes that add tokens, which are given with their types."""
    more = {"tokens": [*types], "token_type": [*types.values()], "scores": [-1000.0] * len(types)}
    return {f"tokenizer.ggml.{key}": VOCABULARY[f"tokenizer.ggml.{key}"] + more[key] for key in more}


@pytest.mark.parametrize(
    ("name", "text", "token_ids"),
    [
        ("llama-spm", "<s>a</s>b", [1, 1, 263, 2, 289]),
        ("phi-3", "<|user|>\n a<|end|>", [1, 32010, 263, 32007]),
        ("gemma-4", "<|turn>a<turn|></s>", [2, 105, 236746, 106, 954, 236751, 236813]),
        ("llama-bpe", "a<|eot_id|> a", [128000, 64, 128009, 264]),
        ("qwen35", "<|im_start|>a<|im_end|></s>", [151644, 64, 151645, 128247]),
        ("gpt-2", "a<|endoftext|>", [64, 50256]),
        ("refact", "<fim_prefix>a", [1, 83]),
        ("falcon", ">>TITLE<<a", [0, 76]),
        ("deepseek-coder", "a", [32013, 64]),
    ],
)
def test_ids_equal_llama_cpps_and_spell_the_text(name, text, token_ids):
    path = real_vocabulary(name)
    tokenizer = tokenizer_of(path)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    recorded = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(each, add_special_tokens=False) for each in texts] == recorded
    assert tokenizer.encode(text, add_special_tokens=True) == token_ids
    for each in TEXTS:
        spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode(each, add_special_tokens=True)))
        assert spelled.decode() == " " * (name in ("llama-spm", "phi-3")) + each
    count = len(tokenizer.encode(long := "".join(TEXTS) * 300, add_special_tokens=False))
    assert [tokenizer.is_far_over(long, limit) for limit in (count, count * 9 // 10)] == [False, True]


@pytest.mark.parametrize("has_prefix", [True, False])
def test_scores_give_the_ids_of_sentencepiece_itself(tmp_path, has_prefix):
    """Without the prefix and with tokens of the user's, it is a vocabulary like Gemma 3's."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*ENGLISH.split("."), *TEXTS]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        user_defined_symbols=[] if has_prefix else ["\n\n"],
        minloglevel=2,
        num_threads=1,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = oracle.id_to_piece([*range(420)])
    keys = {"model": "llama", "tokens": tokens, "scores": oracle.get_score([*range(420)])}
    keys |= {
        "add_space_prefix": has_prefix,
        "token_type": [2, 3, 3, *(1 + 3 * (t == "\n\n") for t in tokens[3:])],
    }
    tokenizer = tokenizer_of(write(tmp_path / "v.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys}))

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from([*ENGLISH.split(), *TEXTS, " ", "\n"]) | st.text(max_size=2), min_size=1))
    def check(words):
        assert tokenizer.encode("".join(words), add_special_tokens=False) == oracle.encode("".join(words))

    check()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("smollm", ["isOk", "'s", " ", "1", "2", "3", "4", "/", "\n"]),
        ("dbrx", ["isOk", "'s", " ", "123", "4", "/\n"]),
        ("tekken", ["is", "Ok", "'s", " ", "1", "2", "3", "4", "/\n"]),
        ("gpt-4o", ["is", "Ok's", " ", "123", "4", "/\n"]),
    ],
)
def test_pre_tokenizers_that_llama_cpp_has_no_file_for_cut_words_their_way(tmp_path, pre, words):
    keys = {"model": "gpt2", "pre": pre, "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    path = write(tmp_path / "v.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys})
    cut, text = tokenizer_of(path)._inner.pre_tokenizer.pre_tokenize_str, "".join(words)
    assert [text[start:end] for _, (start, end) in cut(text)] == words


@pytest.mark.parametrize(
    ("types", "keys", "stops"),
    [
        ({}, {}, ["</s>"]),
        (
            {"<|user|>": 3, "<|observation|>": 3},
            {"eot": 0, "eom": 1},
            ["</s>", "<|user|>", "<|observation|>"],
        ),
        ({"<|im_start|>": 3, "<|im_end|>": 1, "[PAD]": 1}, {"eot": 99}, ["</s>", "<|im_end|>"]),
        ({"<|end|>": 3, "<|endoftext|>": 4}, {}, ["</s>", "<|end|>", "<|endoftext|>"]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {"eot": 0}, ["</s>", "<|return|>", "<|call|>"]),
    ],
)
def test_stop_tokens_come_from_keys_and_from_names_and_print_nothing(tmp_path, types, keys, stops):
    ids = {f"tokenizer.ggml.{role}_token_id": len(TOKENS) + index for role, index in keys.items()}
    model = served(tmp_path, with_tokens(types) | ids)
    assert [*map(model.tokenizer.token_name, model.info.eos_token_ids)] == stops
    assert not any(map(model.tokenizer.token_bytes, model.info.eos_token_ids))


def test_the_template_and_the_defaults_come_from_the_file_and_not_from_its_folder(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("another model's")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    model = served(tmp_path, with_tokens({"[PAD265]": 5, "<b>": 4}) | sampling)
    assert model.template.render([{"role": "user", "content": "ab"}], {}) == "<s>[user] ab</s>"
    assert (model.info.eos_token_ids, model.info.defaults.temperature, model.info.defaults.top_k) == (
        (2,),
        0.6,
        20,
    )
    assert [model.tokenizer.token_bytes(len(TOKENS) + index) for index in (0, 1)] == [b"", b"<b>"]


@pytest.mark.parametrize(
    ("bos", "eos", "token_ids"), [(None, None, [1, 261]), (False, None, [261]), (True, True, [1, 261, 2])]
)
def test_the_file_says_what_goes_around_a_text(tmp_path, bos, eos, token_ids):
    model = served(tmp_path, {"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos})
    assert model.tokenize("ab") == token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gpt2", "pre": "kimi-k9"}, "unknown pre-tokenizer 'kimi-k9'; .* --tokenizer"),
        ({"model": "t5"}, "of the kind 't5'.* --tokenizer"),
        ({"tokens": None}, "has no tokens.* --tokenizer"),
        ({"model": "gpt2"}, "tokenizer.ggml.merges is missing"),
        ({"scores": [1.0]}, "scores must have a number for each token"),
        ({"tokens": ["a" * 5000]}, "far longer"),
        ({"tokens": ["a" * length for length in range(3000, 3050)]}, "too long for SentencePiece"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_is_refused(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        served(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in changes.items()})


WORDS = st.sampled_from(
    ["", " ", "a", "b", "ab", "a b", "a a", "▁", "▁ a", "é", "<0x41>", "</s>", "<eos>", "{{"]
)
SCALARS = [st.integers(-2, 7), st.floats(width=32), st.booleans(), WORDS]
ANYTHING = st.one_of(st.none(), *SCALARS, *(st.lists(each, min_size=1, max_size=9) for each in SCALARS))
KEYS = [
    *(f"tokenizer.ggml.{key}" for key in ("model", "pre", "tokens", "merges", "scores", "token_type")),
    *(f"tokenizer.ggml.{role}_token_id" for role in ("bos", "eos", "eot", "unknown")),
    *(f"tokenizer.ggml.add_{name}" for name in ("bos_token", "eos_token", "space_prefix")),
    *("tokenizer.chat_template", "general.name", "general.sampling.temp", "general.sampling.top_k"),
]


@settings(max_examples=250)
@given(
    usual=st.tuples(
        st.sampled_from(["llama", "gpt2", "gemma4"]),
        st.sampled_from(sorted(PRE_TOKENIZERS)),
        st.lists(WORDS, min_size=1, max_size=9),
        st.lists(WORDS, min_size=1),
        st.lists(st.floats(width=32), min_size=9, max_size=9),
        st.lists(st.integers(0, 7), min_size=9, max_size=9),
    ),
    changes=st.dictionaries(st.sampled_from(KEYS), ANYTHING, max_size=2),
)
def test_any_metadata_is_refused_or_gives_ids_within_the_vocabulary(tmp_path_factory, usual, changes):
    metadata = dict(zip(KEYS, usual, strict=False)) | changes
    path = write(tmp_path_factory.getbasetemp() / "fuzzed.gguf", metadata)
    with contextlib.suppress(SetupError):
        files = Checkpoint("", Path(), {}, tokenizer=path).tokenizer_files
        tokenizer, stops = tokenizer_of(path), files.read_json("generation_config.json")["eos_token_id"]
        for token_id in [*tokenizer.encode(" ab a b é</s>A<eos>", add_special_tokens=True), *(stops or [])]:
            assert token_id < len(metadata["tokenizer.ggml.tokens"])
            tokenizer.token_bytes(token_id)
