"""DeepSeek V3 and R1: latent attention, and after the first layers, experts chosen from the best groups."""

from typing import Literal

from kvrelay_core.gguf.config import ModelKeys, rope_of
from kvrelay_core.model_config import Count, Positive, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Model
from pod_engine.models.families import glm4_moe
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.latent_attention import LatentAttention, LatentConfig
from pod_engine.models.weights.gguf_names import Names


class Config(LatentConfig, glm4_moe.ExpertsConfig):
    first_k_dense_replace: Count = 3
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    # DeepSeek's own code reads these, and transformers runs only these values.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1


def load(build: LayerBuilder, config: Config) -> Model:
    return glm4_moe.load_decoder(build, config, lambda name: LatentAttention.load(build, name, config))


def gguf_fields(file: ModelKeys) -> Fields:
    """In older files, the keys without _mla have a head's sizes, and kv_b is still one tensor."""
    file.expect("attention.temperature_scale", 0)  # Mistral Large's files have this architecture too
    key_dim, value_dim = (
        file.size(f"attention.{name}_length_mla", file.size(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    strength = 10 * file.one("rope.scaling.yarn_log_multiplier", float, 0.0)  # the file has a tenth of it
    return glm4_moe.GGUF.derive(file) | {
        "qk_nope_head_dim": key_dim - file.size("rope.dimension_count"),
        "v_head_dim": value_dim,
        "n_group": file.get("expert_group_count", 1),
        "topk_group": file.get("expert_group_used_count", 1),
        "routed_scaling_factor": file.get("expert_weights_scale", 1),
        "attention_bias": file.has_tensor(r"blk\.\d+\.attn_kv_a_mqa\.bias"),
        "partial_rotary_factor": 1,
        "rope_parameters": rope_of(file) | {"mscale": strength, "mscale_all_dim": strength},
    }


def gguf_names(config: Config) -> Names:
    return {
        **glm4_moe.GGUF.names(config),
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    }


GGUF = GgufForm(
    {
        **glm4_moe.GGUF.keys,
        "q_lora_rank": "attention.q_lora_rank",
        "kv_lora_rank": "attention.kv_lora_rank",
        "qk_rope_head_dim": "rope.dimension_count",
    },
    gguf_fields,
    gguf_names,
)
