"""Counting in pieces never finds more tokens than the whole text has, and stops at the limit."""

from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from kvrelay import Sampling
from kvrelay_core.errors import ContextLengthError
from kvrelay_core.token_count import count_in_pieces
from support.chats import served
from support.checkpoints import CONTEXT, ENGLISH

UNITS = [
    " ",
    "\n",
    " \n",
    "a",
    "=",
    "7",
    "e\u0301",
    "渡轮",
    "🙂",
    "\x04",
    "<|user|>",
    "<|end|>",
    ENGLISH[:90],
]
TEXTS = st.lists(st.tuples(st.sampled_from(UNITS), st.sampled_from([1, 2, 7, 40, 700])), max_size=8).map(
    lambda runs: "".join(unit * min(count, 2000 // len(unit)) for unit, count in runs)
)


@pytest.fixture(scope="module", params=["byte level", "sentencepiece", "unigram"])
def tokenizer(request):
    """Its markers swallow the white space beside them, as Phi-3's do."""
    options = {"vocab_size": 500, "show_progress": False, "special_tokens": ["<unk>"]}
    if request.param == "unigram":
        made, trainer = models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        made = models.BPE(unk_token="<unk>", fuse_unk=True)
        trainer = trainers.BpeTrainer(max_token_length=16, **options)
    tokenizer = tokenizers.Tokenizer(made)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel() if request.param == "byte level" else pre_tokenizers.Metaspace(split=False)
    )
    tokenizer.train_from_iterator([ENGLISH, *(unit * 32 for unit in UNITS[:8])], trainer)
    tokenizer.add_special_tokens([AddedToken("<|user|>", rstrip=True), AddedToken("<|end|>", lstrip=True)])
    return tokenizer


@settings(max_examples=150)
@given(text=TEXTS, piece_length=st.integers(64, 300))
def test_pieces_never_have_more_tokens_than_the_whole(tokenizer, text, piece_length):
    assert sum(count_in_pieces(tokenizer, text, piece_length, 64)) <= len(tokenizer.encode(text))


def test_pieces_have_nearly_all_of_the_tokens(tokenizer):
    text = ENGLISH * 50
    assert sum(count_in_pieces(tokenizer, text, 8192, 1024)) > 0.99 * len(tokenizer.encode(text))


@pytest.mark.parametrize("unit", [ENGLISH, " ", "=", "渡轮 🙂\n"], ids=["words", "spaces", "rule", "Chinese"])
def test_a_long_prompt_that_just_fits_is_taken(smollm2, unit):
    model, text = served(smollm2), unit * (140_000 // len(unit.encode()))
    token_ids = tuple(model.tokenizer.encode(text, add_special_tokens=True))
    assert model.prepare(text, Sampling(), len(token_ids) + 1).token_ids == token_ids
    with pytest.raises(ContextLengthError):
        model.prepare(text, Sampling(), len(token_ids))


def test_the_work_of_a_refusal_does_not_grow_with_the_prompt(tiny):
    model, lengths = served(tiny), []
    inner = model.tokenizer._inner

    def encode_batch(texts, **options):
        lengths.append(len(texts[0]))
        return inner.encode_batch(texts, **options)

    def characters_read(text):
        lengths.clear()
        with pytest.raises(ContextLengthError, match=f"{len(text)} characters"):
            model.prepare(text, Sampling(), CONTEXT)
        return sum(lengths)

    model.tokenizer.longest_token = 10_000  # or its length alone would refuse the longer text
    model.tokenizer._inner = SimpleNamespace(encode_batch=encode_batch)
    assert characters_read(ENGLISH * 200) == characters_read(ENGLISH * 4000) < 4 * CONTEXT


def test_tokenize_takes_a_text_that_is_several_times_the_context(tiny):
    assert len(served(tiny).tokenize(ENGLISH * 200)) > 3 * CONTEXT
