"""Writes the tokenizer.json that cuts text into the same ids as llama.cpp does with a GGUF file."""

import itertools
import logging
import re
from dataclasses import dataclass
from typing import Any

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.metadata import Metadata
from kvrelay_core.gguf.pre_tokenizers import PRE_TOKENIZERS
from kvrelay_core.gguf.vocabulary import Vocabulary

_SPACE = "\u2581"  # as SentencePiece writes it
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MAX_MERGES = 1 << 21

log = logging.getLogger(__name__)

Json = dict[str, Any]


@dataclass(frozen=True)
class _Kind:
    """What differs between the kinds of vocabulary, all of which merge pairs."""

    steps: Json  # its normalizer, pre-tokenizer and decoder
    options: Json  # of its BPE model
    adds_bos: bool
    has_merges: bool = True  # or else they follow from the tokens' scores


def check_tokenizer(metadata: Metadata) -> None:
    """Refuse a kind of tokenizer that is unknown, without reading its tokens."""
    _kind_of(metadata)


def tokenizer_json(vocabulary: Vocabulary) -> Json:
    metadata, tokens = vocabulary.metadata, vocabulary.tokens
    kind = _kind_of(metadata)
    if not vocabulary.ids:
        raise SetupError(f"{metadata.path} has no tokens; give the model's tokenizer as --tokenizer")
    if kind.has_merges and not metadata.get("tokenizer.ggml.pre") and not kind.options.get("byte_fallback"):
        log.warning(
            "%s doesn't say how to cut text into words; --tokenizer gives better answers", metadata.path
        )
    # Phi-3's special tokens swallow the white space after them. Only the model's name tells.
    strips = bool(re.search("phi-?3", metadata.one("general.name", str, "").lower()))
    added = [
        {"id": id_, "content": tokens[id_], "special": special, "normalized": False}
        | {"rstrip": strips and tokens[id_] not in ("<unk>", "<s>", "<|endoftext|>")}
        | {"lstrip": False, "single_word": False}
        for id_, special in vocabulary.added().items()
    ]
    merges = _stored_merges(vocabulary) if kind.has_merges else _merges_by_score(vocabulary)
    return {
        "version": "1.0",
        "added_tokens": added,
        **kind.steps,
        "post_processor": _post_processor(vocabulary, kind),
        "model": {"type": "BPE", **kind.options, "vocab": vocabulary.ids, "merges": merges},
    }


def _kind_of(metadata: Metadata) -> _Kind:
    model, advice = metadata.one("tokenizer.ggml.model", str, "none"), "give the model's own as --tokenizer"
    if model == "llama":
        steps = _sentencepiece_steps(metadata.one("tokenizer.ggml.add_space_prefix", bool, True))
        return _Kind(steps, {"byte_fallback": True}, adds_bos=True, has_merges=False)
    if model == "gemma4":
        steps = _sentencepiece_steps(False) | {"pre_tokenizer": _split(r"\n+")}
        return _Kind(steps, {"byte_fallback": True}, adds_bos=True)
    if model != "gpt2":
        raise SetupError(
            f"{metadata.path} has a tokenizer of the kind {model[:64]!r}, which is unknown; {advice}"
        )
    name = metadata.one("tokenizer.ggml.pre", str, "") or "default"
    if not (pre := PRE_TOKENIZERS.get(name)):
        raise SetupError(f"{metadata.path} has the unknown pre-tokenizer {name[:64]!r}; {advice}")
    words = {"type": "Sequence", "pretokenizers": [*map(_split, pre.patterns), _BYTE_LEVEL]}
    steps = {"pre_tokenizer": words, "decoder": _BYTE_LEVEL}
    return _Kind(steps, {"ignore_merges": pre.whole_words}, pre.adds_bos)


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _sentencepiece_steps(has_prefix: bool) -> Json:
    """The prefix is a space before the text, and after each added token."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if has_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _stored_merges(vocabulary: Vocabulary) -> list[str]:
    """The library takes none that names a missing token, and would give a repeated one its last rank."""
    tokens, merges = _mergeable(vocabulary), []
    for merge in dict.fromkeys(vocabulary.metadata.many("tokenizer.ggml.merges", str)):
        left, _, right = merge.partition(" ")
        if left in tokens and right in tokens and left + right in tokens:
            merges.append(merge)
    return merges


def _merges_by_score(vocabulary: Vocabulary) -> list[str]:
    """SentencePiece joins whichever two neighbours make the token with the best score.

    Among equal scores it takes the leftmost pair, so a run of spaces grows from its start. Ranking the pairs
    with a longer left side first does the same.
    """
    ids, scores = _mergeable(vocabulary), vocabulary.per_token("scores", [0] * len(vocabulary.tokens))
    if len(set(scores)) == 1:  # the converter had none. A vocabulary lists its tokens from best to worst
        scores = [-id_ for id_ in range(len(scores))]
    pairs = (
        (-scores[id_], -cut, f"{token[:cut]} {token[cut:]}")
        for token, id_ in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    ranked = sorted(itertools.islice(pairs, _MAX_MERGES + 1))
    if len(ranked) > _MAX_MERGES:
        raise SetupError(f"{vocabulary.metadata.path} is damaged: its tokens make over {_MAX_MERGES} merges")
    return [merge for _, _, merge in ranked]


def _mergeable(vocabulary: Vocabulary) -> dict[str, int]:
    """A space divides the sides of a merge. By the time that a text is merged, it has none left."""
    return {token: id_ for token, id_ in vocabulary.ids.items() if " " not in token}


def _post_processor(vocabulary: Vocabulary, kind: _Kind) -> Json:
    """Puts the BOS and EOS tokens around a text, if the file asks for them."""
    metadata, ends = vocabulary.metadata, dict[str, Json]()
    for role, usual in (("bos", kind.adds_bos), ("eos", False)):
        wanted = metadata.one(f"tokenizer.ggml.add_{role}_token", bool, usual)
        wanted |= role == "bos" and metadata.get("tokenizer.ggml.model") == "gemma4"  # its first files say no
        if wanted and (id_ := vocabulary.id_of(role)) is not None:
            ends[role] = {"id": role, "ids": [id_], "tokens": [vocabulary.tokens[id_]]}

    def around(*texts: str) -> list[Json]:
        return [
            {"Sequence" if name in texts else "SpecialToken": {"id": name, "type_id": 0}}
            for name in ("bos", *texts, "eos")
            if name in texts or name in ends
        ]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A", "B"),
        "special_tokens": ends,
    }
