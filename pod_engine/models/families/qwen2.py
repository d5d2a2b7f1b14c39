"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from collections.abc import Sequence

from kvrelay_core.model_config import Count, Flag, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import AttentionType, ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(ModelConfig):
    intermediate_size: Size
    layer_types: Sequence[AttentionType] | None = None
    use_sliding_window: Flag = False
    sliding_window: Count | None = 4096
    max_window_layers: Count = 28  # despite its name, the first layer that has the window

    def window(self, index: int) -> int | None:
        usual = "sliding_attention" if index >= self.max_window_layers else "full_attention"
        is_sliding = self.use_sliding_window and self.type_of_layer(index, usual) == "sliding_attention"
        return (self.sliding_window or None) if is_sliding else None


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        return (
            Attention.load(build, f"{prefix}.self_attn", bias=True, window=config.window(index)),
            Mlp.load(build, f"{prefix}.mlp", config.intermediate_size),
        )

    return Decoder.load(build, load_layer)


GGUF = GgufForm()
