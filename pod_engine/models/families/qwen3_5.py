"""Qwen3.5: three gated delta nets to each layer of gated attention."""

from collections.abc import Sequence
from typing import Literal

from kvrelay_core.model_config import Flag, Positive, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.delta_net import DeltaNet, DeltaNetConfig, InputLoader, load_separate_inputs
from pod_engine.models.layers.mlp import Mlp


class HybridConfig(DeltaNetConfig, ModelConfig):
    """What the Qwen families with delta nets have in common."""

    norm_offset = 1
    has_partial_rope = True

    head_dim: Size = 256
    attention_bias: Flag = False
    partial_rotary_factor: Positive = 0.25
    layer_types: (
        Sequence[Literal["linear_attention", "full_attention", "qwen_sparse_attention", "indexed_attention"]]
        | None
    ) = None
    full_attention_interval: Size = 4

    def attends(self, index: int) -> bool:
        usual = "linear_attention" if (index + 1) % self.full_attention_interval else "full_attention"
        return self.type_of_layer(index, usual) != "linear_attention"


class Config(HybridConfig):
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4


def load_token_mixer(
    build: LayerBuilder,
    config: HybridConfig,
    index: int,
    prefix: str,
    load_inputs: InputLoader = load_separate_inputs,
) -> Block:
    if config.attends(index):
        return Attention.load_gated(build, f"{prefix}.self_attn", bias=config.attention_bias)
    return DeltaNet.load(build, f"{prefix}.linear_attn", config, load_inputs=load_inputs)


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        mixer = load_token_mixer(build, config, index, prefix)
        return mixer, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)
