"""Turns a GGUF file's metadata into the fields of config.json that all families share.

A family's module adds its own fields (pod_engine/models/gguf_form.py).
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from kvrelay_core.errors import SetupError
from kvrelay_core.families import FAMILIES
from kvrelay_core.gguf.header import Header
from kvrelay_core.gguf.metadata import T
from kvrelay_core.model_config import TextConfig

# The key that each field comes from, after the architecture's name. Like llama.cpp, it passes over
# rope.scaling.yarn_attn_factor, which the converter fills from two fields with different meanings.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_parameters.factor": "rope.scaling.factor",
    "rope_parameters.original_max_position_embeddings": "rope.scaling.original_context_length",
    "rope_parameters.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope_parameters.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope_parameters.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope_parameters.llama_4_scaling_beta": "attention.temperature_scale",
    "rope_parameters.gain": "rope.scaling.attn_factor",
}
_DERIVED = {"partial_rotary_factor": "rope.dimension_count's share of a head"}


class ModelKeys:
    """The keys that start with the architecture's name, without that name."""

    def __init__(self, header: Header) -> None:
        self.header, self._prefix = header, f"{header.architecture}."

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    @property
    def num_blocks(self) -> int:
        return self.size("block_count")

    @property
    def num_layers(self) -> int:
        """The last blocks may be MTP layers."""
        return self.num_blocks - self.one("nextn_predict_layers", int, 0)

    def get(self, key: str, default: object = None) -> Any:
        """Unchecked, for a field that the config checks."""
        return self.header.metadata.get(self._prefix + key, default)

    def shared(self, key: str) -> Any:
        """The same, for a field that all layers share. The file may repeat it for each."""
        value = self.get(key)
        return (
            value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value
        )

    def one(self, key: str, kind: type[T], default: T | None = None) -> T:
        return self.header.metadata.one(self._prefix + key, kind, default)

    def many(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        return self.header.metadata.many(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        if (size := own if type(own := self.shared(key)) is int else self.one(key, int, default)) <= 0:
            self.refuse(key, "a positive whole number")
        return size

    def of_layers(self, key: str, kind: type[T]) -> list[T]:
        """The key may have a value for each layer, or one for all."""
        if not isinstance(self.get(key), list):
            return [self.one(key, kind)] * self.num_layers
        if len(values := self.many(key, kind)) < self.num_layers:
            self.refuse(key, f"a list for {self.num_layers} layers")
        return values[: self.num_layers]

    def expect(self, key: str, *known: object) -> None:
        """Refuse any other value. The key may be absent."""
        if key in self and self.get(key) not in known:
            self.refuse(key, " or ".join(map(repr, known)) + " for kvrelay")

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise SetupError(
            f"{self.header.path}: {self._prefix}{key} must be {wanted}, not {self.get(key)!r:.80}"
        )

    def has_tensor(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in self.header.tensors)

    def reworded(self, message: str, own_keys: Mapping[str, str]) -> str:
        """With the file's keys in place of the fields that they fill."""
        keys = {field: self._prefix + key for field, key in {**_KEYS, **_DERIVED, **own_keys}.items()}
        return re.sub(r"\w+(\.\w+)*", lambda word: keys.get(word[0], word[0]), message)


def config_of(header: Header) -> dict[str, Any]:
    keys, family = ModelKeys(header), _family_of(header)
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{header.path} lacks the tensor token_embd.weight")
    if not 0 < keys.num_layers <= keys.num_blocks <= len(header.tensors):
        keys.refuse("block_count", "the number of the file's layers, with any MTP layers")
    head_dim = keys.size(
        "attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count")
    )
    if "attention.kv_lora_rank" not in keys:  # a latent is wider than its value
        keys.expect("attention.value_length", head_dim)
    keys.expect("attention.causal", True)
    keys.expect("attention.max_alibi_bias", 0)
    keys.expect("attention.clamp_kqv", 0)
    if keys.get("expert_count"):  # no tensor's shape would show that a family's default is wrong
        keys.size("expert_used_count")
    config = {field: keys.shared(key) for field, key in _KEYS.items() if "." not in field} | {
        "model_type": family,
        "dtype": "float32" if all(each.type == "F32" for each in header.tensors.values()) else "bfloat16",
        "vocab_size": math.prod(header.tensors["token_embd.weight"].shape[:-1]),
        "num_hidden_layers": keys.num_layers,
        "head_dim": head_dim,
        "rms_norm_eps": keys.one("attention.layer_norm_rms_epsilon", float),
        "rope_theta": keys.get("rope.freq_base", 1e4),
        "partial_rotary_factor": _share(keys.size("rope.dimension_count", head_dim), head_dim),
        "rope_parameters": rope_of(keys),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": keys.has_tensor(r"blk\.\d+\.attn_q(kv)?\.bias"),
        "mlp_bias": keys.has_tensor(r"blk\.\d+\.ffn_down\.bias"),
        # So that the config's hash covers the keys that only the family's module reads.
        "gguf": {
            key: header.metadata[key] for key in header.metadata if key.startswith(f"{header.architecture}.")
        },
    }
    try:
        TextConfig.parse(config)
    except ValueError as error:
        raise SetupError(f"{header.path}: {keys.reworded(str(error), {})}") from None
    return config


def _family_of(header: Header) -> str:
    families = {family.gguf: name for name, family in FAMILIES.items() if family.gguf}
    if header.architecture not in families:
        raise SetupError(
            f"{header.path} has the architecture {header.architecture!r:.80}; "
            f"kvrelay runs {', '.join(sorted(families))}"
        )
    return families[header.architecture]


def _share(part: int, whole: int) -> float:
    """Rounded up, so that `int(whole * share)` is the part again."""
    return 1.0 if part == whole else math.nextafter(part / whole, math.inf)


def rope_of(keys: ModelKeys) -> dict[str, Any]:
    """Scalings other than the linear one and YaRN are stored as a tensor with a divisor for each pair."""
    keys.expect("rope.scaling.type", "none", "linear", "yarn", "longrope")
    rope = {field.partition(".")[2]: keys.get(key) for field, key in _KEYS.items() if "." in field}
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))  # the second is its old name
    kind, divisors = keys.get("rope.scaling.type", "linear"), None
    if "rope_freqs.weight" in keys.header.tensors:
        divisors = "rope_freqs.weight"
    elif kind == "longrope" or "rope_factors_long.weight" in keys.header.tensors:
        is_long = keys.size("context_length") > keys.size("rope.scaling.original_context_length")
        divisors = f"rope_factors_{'long' if is_long else 'short'}.weight"
    is_scaled = kind in ("linear", "yarn") and factor
    return rope | {
        "rope_type": kind if is_scaled else "default",
        "factor": factor or None,
        "mscale": 1,
        "divisors": divisors,
    }
