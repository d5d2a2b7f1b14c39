"""How a family looks in a GGUF file, beyond what all families share. Its module declares that as `GGUF`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from kvrelay_core.gguf.config import ModelKeys
from pod_engine.models.weights.gguf_names import Names

Fields: TypeAlias = dict[str, Any]

EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


@dataclass(frozen=True)
class GgufForm:
    # Each field's key, after the architecture's name. Messages name the key in place of the field.
    keys: Mapping[str, str] = field(default_factory=dict)
    # The fields that are no key's plain value. They may replace shared ones.
    derive: Callable[[ModelKeys], Fields] = lambda _: {}
    # From its config, the tensors that `SHARED_NAMES` lacks or has otherwise.
    names: Callable[[Any], Names] = lambda _: {}

    def fields(self, file: ModelKeys) -> Fields:
        return {name: file.get(key) for name, key in self.keys.items()} | self.derive(file)


def window_pattern(file: ModelKeys, usual_period: int) -> list[str]:
    """The layer types. The file may say which layers have a window, or after how many comes a full one."""
    key = "attention.sliding_window_pattern"
    if isinstance(file.get(key), list):
        slides = file.of_layers(key, bool)
    else:
        period = file.size(key, usual_period) if file.get("attention.sliding_window") else 1
        slides = [(index + 1) % period > 0 for index in range(file.num_layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]
