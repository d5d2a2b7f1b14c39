import json

import pytest
import tokenizers
from hypothesis import given, settings, strategies

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.tokenizer import Tokenizer
from kvrelay_core.tokenizer_digest import differing_parts, digest_of, short_hash


@pytest.fixture(scope="module")
def changed_parts(tiny):
    text = (tiny / "tokenizer.json").read_text()

    def compare(change):
        change(content := json.loads(text))
        both = (tokenizers.Tokenizer.from_str(each) for each in (text, json.dumps(content)))
        return differing_parts(*map(digest_of, both))

    return compare


@settings(max_examples=10)
@given(strategies.randoms(use_true_random=True))
def test_swapping_any_two_ids_or_merges_shows(changed_parts, random):
    def swap(items, keys):
        one, other = random.sample(keys, 2)
        items[one], items[other] = items[other], items[one]

    assert changed_parts(lambda c: swap(c["model"]["vocab"], list(c["model"]["vocab"])[2:])) == ["vocabulary"]
    assert changed_parts(lambda c: swap(c["model"]["merges"], range(len(c["model"]["merges"])))) == ["merges"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("added tokens", lambda content: content["added_tokens"][0].update(special=False)),
        ("model settings", lambda content: content["model"].update(ignore_merges=True)),
        ("normalizer", lambda content: content.update(normalizer={"type": "Lowercase"})),
        ("pre-tokenizer", lambda content: content["pre_tokenizer"].update(add_prefix_space=True)),
        ("decoder", lambda content: content.update(decoder=None)),
        (
            "post-processor",
            lambda content: content.update(
                post_processor={"type": "BertProcessing", "cls": ["<|start|>", 0], "sep": ["<|end|>", 1]}
            ),
        ),
    ],
)
def test_each_other_part_is_named(changed_parts, part, change):
    assert changed_parts(change) == [part]


def test_a_unigram_models_scores_count():
    models = (tokenizers.models.Unigram([("a", -1.0), ("aa", score)], 0) for score in (-1.0, -9.0))
    assert differing_parts(*(digest_of(tokenizers.Tokenizer(model)) for model in models)) == ["vocabulary"]


def test_no_version_of_the_library_changes_a_digest():
    """If one does, routers and pods on either side of it would refuse each other."""
    digest = digest_of(tokenizers.Tokenizer(tokenizers.models.BPE({"é": 1, "a": 0, "aé": 2}, [("a", "é")])))
    assert digest["vocabulary"] == short_hash('{"a":0,"é":1,"aé":2}'.encode())
    assert digest["merges"] == short_hash('["a","é"]]}'.encode())
    assert digest["model settings"] == short_hash({"type": "BPE"})


def test_another_spelling_is_no_difference(changed_parts):
    def respell(content):
        model, inner = content["model"], content["pre_tokenizer"] | {"trim_offsets": False}
        model["vocab"] = dict(reversed(model["vocab"].items()))
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
        del model["ignore_merges"]
        content["normalizer"] = {"type": "Sequence", "normalizers": []}
        content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [inner]}
        content["decoder"]["add_prefix_space"] = False
        content["post_processor"] = inner

    assert changed_parts(respell) == []


def test_a_copy_that_transformers_saved_after_padding_is_the_same(tiny, tmp_path):
    from transformers import PreTrainedTokenizerFast

    saved = PreTrainedTokenizerFast.from_pretrained(tiny, pad_token="<|end|>")
    saved(["a", "b c"], padding="max_length", truncation=True, max_length=8)
    saved.save_pretrained(tmp_path)
    own, copy = (open_checkpoint(str(tiny), weights=False, tokenizer=name) for name in (None, str(tmp_path)))
    assert Tokenizer(own).digest() == Tokenizer(copy).digest()
