"""Granite with experts."""

from kvrelay_core.model_config import Size
from kvrelay_kernels.weights import Routing
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, Model
from pod_engine.models.families import granite, llama
from pod_engine.models.gguf_form import EXPERT_KEYS, GgufForm
from pod_engine.models.layers.moe import MoE, load_experts
from pod_engine.models.weights.gguf_names import (
    Names,
    expert_names,
)


class Config(granite.Config):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2


def load(build: LayerBuilder, config: Config) -> Model:
    def load_moe(layer: str) -> Block:
        prefix, count = f"{layer}.block_sparse_moe", config.num_local_experts
        router_name, names = "router.layer", ("input_linear.weight", "output_linear.weight")
        if f"{prefix}.router.weight" in build.weights:  # as transformers 5 holds them in memory
            router_name, names = "router", ("experts.gate_up_proj", "experts.down_proj")
        router = build.chooser(build.weight(f"{prefix}.{router_name}", count, build.hidden))
        experts = load_experts(
            build, prefix, count, config.intermediate_size, field="intermediate_size", stack_names=names
        )
        return MoE.of(build, router, Routing(config.num_experts_per_tok, normalize=True), experts)

    return granite.load_with(build, config, load_moe)


def gguf_names(config: Config) -> Names:
    return {
        **llama.gguf_names(config),
        **expert_names("block_sparse_moe"),
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.router.layer": "ffn_gate_inp",
    }


GGUF = GgufForm(
    {**granite.GGUF.keys, **EXPERT_KEYS, "num_local_experts": "expert_count"}, granite.gguf_fields, gguf_names
)
