"""Mistral: Llama, with one sliding window for all layers or for none."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from kvrelay_core.model_config import Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import AttentionType, ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(ModelConfig):
    hidden_size: Size = 4096
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: Sequence[AttentionType] | None = None  # Ministral 8B has the window only in some layers

    def window(self, index: int) -> int | None:
        return None if self.type_of_layer(index, "") == "full_attention" else self.sliding_window


def load(build: LayerBuilder, config: Config, query_gains: Tensor | None = None) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        attention = Attention.load(build, f"{prefix}.self_attn", window=config.window(index))
        attention = replace(attention, rope=replace(attention.rope, query_gains=query_gains))
        return attention, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)
