"""SmolLM3: Llama, in which every fourth layer has no rope."""

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from kvrelay_core.model_config import Flag, Positive, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import AttentionType, require
from pod_engine.models.context import Block, Model
from pod_engine.models.families import llama
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(llama.Config):
    num_key_value_heads: Size | None = 4
    tie_word_embeddings: Flag = True
    rope_theta: Positive = 2e6
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has rope
    no_rope_layer_interval: Size = 4
    layer_types: Sequence[AttentionType] | None = None
    use_sliding_window: Flag = False
    sliding_window: Size | None = None

    def has_rope(self, index: int) -> bool:
        return bool(
            self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval
        )

    def window(self, index: int) -> int | None:
        usual = (
            "sliding_attention" if self.use_sliding_window and not self.has_rope(index) else "full_attention"
        )
        return self.sliding_window if self.type_of_layer(index, usual) == "sliding_attention" else None

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        count = self.num_hidden_layers
        require(
            not self.no_rope_layers or len(self.no_rope_layers) >= count,
            f"no_rope_layers must list {count} layers",
        )
        return self


def load(build: LayerBuilder, config: Config) -> Model:
    no_rotation, bias = build.rotations.identity(), config.attention_bias

    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        rotation, window = None if config.has_rope(index) else no_rotation, config.window(index)
        return (
            Attention.load(
                build, f"{prefix}.self_attn", rotation=rotation, window=window, bias=bias, output_bias=bias
            ),
            Mlp.load(build, f"{prefix}.mlp", config.intermediate_size, bias=config.mlp_bias),
        )

    return Decoder.load(build, load_layer)


GGUF = llama.GGUF
