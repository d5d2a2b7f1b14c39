"""Llama, and the many models of its shape, such as SmolLM2."""

import torch

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Flag, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.weights.gguf_names import (
    Names,
    qkv_names,
)


class Config(ModelConfig):
    intermediate_size: Size
    attention_bias: Flag = False
    mlp_bias: Flag = False


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        bias = config.attention_bias
        return (
            Attention.load(build, f"{prefix}.self_attn", bias=bias, output_bias=bias),
            Mlp.load(build, f"{prefix}.mlp", config.intermediate_size, bias=config.mlp_bias),
        )

    return Decoder.load(build, load_layer)


def gguf_names(config: ModelConfig) -> Names:
    """In each query and key head, the file has the two values that turn together side by side."""
    dim = config.head_width
    return qkv_names(lambda size: torch.arange(size).view(-1, dim // 2, 2).mT.flatten())


def gguf_fields(file: ModelKeys) -> Fields:
    file.expect("expert_count", 0)  # Mixtral's files have this architecture too
    return {}


GGUF = GgufForm(derive=gguf_fields, names=gguf_names)
