"""Llama, and the many models of its shape, such as SmolLM2."""

from kvrelay_core.model_config import Flag, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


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
