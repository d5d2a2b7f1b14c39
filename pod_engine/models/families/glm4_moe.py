"""GLM-4.5 to 4.7: a rope on half of each head, and after the first layers, experts chosen by sigmoids."""

from collections.abc import Callable
from dataclasses import replace

import torch

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Count, Flag, Positive, Size
from kvrelay_kernels.weights import Routing
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import EXPERT_KEYS, Fields, GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.layers.moe import MoE, load_experts
from pod_engine.models.weights.gguf_names import (
    expert_names,
    mlp_names,
)


class ExpertsConfig(ModelConfig):
    """The layers after attention, which GLM has from DeepSeek V3."""

    intermediate_size: Size
    first_k_dense_replace: Count = 1  # the first layer that has experts
    n_routed_experts: Size
    n_shared_experts: Size = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: Flag = True
    routed_scaling_factor: Positive = 1

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace


class Config(ExpertsConfig):
    has_partial_rope = True

    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive = 0.5
    attention_bias: Flag = False
    use_qk_norm: Flag = False


def load(build: LayerBuilder, config: Config) -> Model:
    bias, head_norms = config.attention_bias, config.use_qk_norm
    return load_decoder(
        build, config, lambda name: Attention.load(build, name, bias=bias, head_norms=head_norms)
    )


def load_decoder(build: LayerBuilder, config: ExpertsConfig, load_attention: Callable[[str], Block]) -> Model:
    if not build.wants_mtp:
        build.weights.skip(rf"model\.layers\.{config.num_hidden_layers}\..*")

    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        attention = load_attention(f"{prefix}.self_attn")
        if index == config.num_hidden_layers or config.has_experts(index):
            return attention, _load_moe(build, config, f"{prefix}.mlp")
        return attention, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)


def _load_moe(build: LayerBuilder, config: ExpertsConfig, prefix: str) -> MoE:
    count, size = config.n_routed_experts, config.moe_intermediate_size
    router = build.chooser(build.floats(f"{prefix}.gate.weight", count, build.hidden), dtype=torch.float32)
    routing = Routing(
        config.num_experts_per_tok,
        config.norm_topk_prob,
        score="sigmoid",
        bias=build.floats(f"{prefix}.gate.e_score_correction_bias", count),
        scales=build.constant(count, config.routed_scaling_factor),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )
    shared = Mlp.load(
        build, f"{prefix}.shared_experts", size * config.n_shared_experts, field="moe_intermediate_size"
    )
    return replace(MoE.of(build, router, routing, load_experts(build, prefix, count, size)), shared=shared)


def gguf_fields(file: ModelKeys) -> Fields:
    file.expect("expert_gating_func", 2)  # which is the sigmoid
    return {
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.header.tensors,
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "norm_topk_prob": file.get("expert_weights_norm", False),
    }


GGUF = GgufForm(
    {
        **EXPERT_KEYS,
        "n_routed_experts": "expert_count",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "first_k_dense_replace": "leading_dense_block_count",
        "norm_topk_prob": "expert_weights_norm",
    },
    gguf_fields,
    lambda _: {
        "post_attention_layernorm": "post_attention_norm",
        "mlp.gate": "ffn_gate_inp",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **expert_names("mlp"),
        **mlp_names("mlp.shared_experts", "_shexp"),
    },
)
