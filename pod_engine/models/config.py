"""The fields of config.json that every family has. A family's own `Config` adds fields and defaults."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from kvrelay_core.model_config import Flag, Positive, RopeConfig, Size, TextConfig
from kvrelay_kernels.weights import GELU, SILU, Activation

AttentionType = Literal["full_attention", "sliding_attention"]


class UnsupportedError(Exception):
    """A checkpoint asks for something that the layers can't do. The message names it."""


def require(condition: object, rule: str) -> None:
    """For a config's validators. The rule names its fields."""
    if not condition:
        raise ValueError(rule)


class ModelConfig(TextConfig):
    norm_offset: ClassVar[float] = 0  # 1 where a norm's weight is stored as its difference from 1
    has_partial_rope: ClassVar[bool] = False  # whether the family can turn only a part of each head

    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: Flag = False
    layer_types: Sequence[str] | None = None
    rope_theta: Positive = 1e4
    partial_rotary_factor: Positive = 1

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return SILU if self.hidden_act == "silu" else GELU

    @property
    def rope(self) -> RopeConfig:
        return self.filled(self.stored_rope, self.rope_theta)

    def filled(self, rope: RopeConfig, usual_theta: float) -> RopeConfig:
        """With its base, its share of a head and its original length, which the top level may hold."""
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings
        return rope.model_copy(
            update={
                "rope_theta": rope.rope_theta or usual_theta,
                "partial_rotary_factor": rope.partial_rotary_factor or self.partial_rotary_factor,
                "original_max_position_embeddings": original or self.max_position_embeddings,
            }
        )

    def type_of_layer(self, index: int, usual: str) -> str:
        return self.layer_types[index] if self.layer_types else usual

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        count, share = self.num_hidden_layers, self.rope.partial_rotary_factor
        require(
            not self.layer_types or len(self.layer_types) == count, f"layer_types must list {count} layers"
        )
        require(
            share == 1 or self.has_partial_rope,
            f"partial_rotary_factor must be 1 in this family, not {share}",
        )
        return self
