"""Qwen3-MoE: Qwen3 with experts. The later Qwen families store theirs in the same way."""

from dataclasses import replace

from pydantic import AliasChoices, Field

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Flag, Section, Size, WholeNumbers
from kvrelay_kernels.weights import Routing
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, Model
from pod_engine.models.families import qwen3
from pod_engine.models.gguf_form import EXPERT_KEYS, Fields, GgufForm
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.layers.moe import MoE, load_experts
from pod_engine.models.weights.gguf_names import (
    Names,
    expert_names,
    mlp_names,
)


class ExpertsConfig(Section):
    num_experts: Size = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: WholeNumbers = []

    def has_experts(self, index: int) -> bool:
        return index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0


class Config(ExpertsConfig, qwen3.Config):
    head_dim: Size | None = None
    intermediate_size: Size = 6144

    def window(self, index: int) -> int | None:
        return (self.sliding_window or None) if self.use_sliding_window else None


def load_moe(build: LayerBuilder, config: ExpertsConfig, prefix: str, shared_size: int = 0) -> MoE:
    """With a `shared_size`, every row also takes a shared expert, behind a gate."""
    router = build.chooser(build.weight(f"{prefix}.gate", config.num_experts, build.hidden))
    experts = load_experts(build, prefix, config.num_experts, config.moe_intermediate_size)
    moe = MoE.of(build, router, Routing(config.num_experts_per_tok, config.norm_topk_prob), experts)
    if not shared_size:
        return moe
    shared = Mlp.load(build, f"{prefix}.shared_expert", shared_size, field="shared_expert_intermediate_size")
    return replace(
        moe, shared=shared, shared_gate=build.linear(prefix, {"shared_expert_gate": 1}, build.hidden)
    )


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        attention = qwen3.load_attention(build, config, index, prefix)
        if config.has_experts(index):
            return attention, load_moe(build, config, f"{prefix}.mlp")
        return attention, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)


def gguf_fields(file: ModelKeys) -> Fields:
    return {"norm_topk_prob": file.one("expert_weights_norm", bool, True)}


GGUF_NAMES: Names = {
    "mlp.gate": "ffn_gate_inp",
    **expert_names("mlp"),
    **mlp_names("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
GGUF = GgufForm(EXPERT_KEYS, gguf_fields, lambda _: GGUF_NAMES)
