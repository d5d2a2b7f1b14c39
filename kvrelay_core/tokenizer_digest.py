"""Hashes of a tokenizer's parts, by which a router compares its own with a pod's.

They follow what a tokenizer does, and not how its file spells that. So a copy that another version of
transformers or tokenizers has saved or read has the same ones.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import tokenizers

Digest: TypeAlias = Mapping[str, str]  # a hash for each part, by the name that messages give it


def digest_of(tokenizer: tokenizers.Tokenizer) -> Digest:
    # The library writes a model's settings, its vocabulary by id, and any merges, in that order. Parsing the
    # last two would take seconds.
    settings, _, tables = tokenizer.model.__getstate__().partition(b',"vocab":')
    vocabulary, _, merges = tables.partition(b',"merges":[')
    added = tokenizer.get_added_tokens_decoder().items()
    parts = {
        "vocabulary": vocabulary,
        "added tokens": {token_id: _settings(token.__getstate__()) for token_id, token in added},
        "merges": merges,
        "model settings": _settings(json.loads(settings + b"}")),
        "normalizer": _steps(tokenizer.normalizer),
        "pre-tokenizer": _steps(tokenizer.pre_tokenizer),
        "post-processor": tokenizer.encode("").ids,  # those that it puts around every text
        # A ByteLevel decoder has a pre-tokenizer's settings, and uses none.
        "decoder": [
            step["type"] if step["type"] == "ByteLevel" else step for step in _steps(tokenizer.decoder)
        ],
    }
    return {name: short_hash(part) for name, part in parts.items()}


def differing_parts(one: Digest, other: Digest) -> list[str]:
    return [name for name in one if one[name] != other.get(name)]


def short_hash(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=dict).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _steps(component: Any) -> list[dict[str, Any]]:
    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [_settings(step)]
        (members,) = (value for value in step.values() if isinstance(value, list))
        return [inner for member in members for inner in flatten(member)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Without those that are off, as a newer library's new ones are, and the one that only moves offsets."""
    return {name: value for name, value in fields.items() if value and name != "trim_offsets"}
