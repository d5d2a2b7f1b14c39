"""Qwen3.5 with experts, one of which every token takes."""

from kvrelay_core.model_config import Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, Model
from pod_engine.models.families import qwen3_5, qwen3_moe
from pod_engine.models.gguf_form import EXPERT_KEYS, GgufForm
from pod_engine.models.layers.decoder import Decoder


class Config(qwen3_moe.ExpertsConfig, qwen3_5.HybridConfig):
    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512


def load(build: LayerBuilder, config: Config) -> Model:
    normalizing = config.model_copy(update={"norm_topk_prob": True})  # whatever the config says

    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        return (
            qwen3_5.load_token_mixer(build, config, index, prefix),
            qwen3_moe.load_moe(build, normalizing, f"{prefix}.mlp", config.shared_expert_intermediate_size),
        )

    return Decoder.load(build, load_layer)


GGUF = GgufForm(
    {
        **qwen3_5.GGUF.keys,
        **EXPERT_KEYS,
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    },
    lambda file: qwen3_5.gguf_fields(file) | qwen3_moe.gguf_fields(file),
    lambda config: {**qwen3_5.gguf_names(config), **qwen3_moe.GGUF_NAMES},
)
