"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from kvrelay_core.model_config import Flag, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, Model
from pod_engine.models.families import qwen2
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(qwen2.Config):
    head_dim: Size | None = 128
    attention_bias: Flag = False


def load_attention(build: LayerBuilder, config: Config, index: int, prefix: str) -> Attention:
    bias, window = config.attention_bias, config.window(index)
    return Attention.load(
        build, f"{prefix}.self_attn", window=window, bias=bias, output_bias=bias, head_norms=True
    )


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        attention = load_attention(build, config, index, prefix)
        return attention, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)


GGUF = qwen2.GGUF
