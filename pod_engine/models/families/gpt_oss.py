"""GPT-OSS: windows and full layers in turn, with sinks, and experts with biases and a clamped gate."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys, rope_of
from kvrelay_core.model_config import Flag, Positive, RopeConfig, Size
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.weights import Activation, Experts, Routing
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import AttentionType, ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import EXPERT_KEYS, Fields, GgufForm, window_pattern
from pod_engine.models.layers.attention import Attention, Heads
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.moe import MoE
from pod_engine.models.weights.gguf_names import mlp_names
from pod_engine.models.weights.shard import Dim


class Config(ModelConfig):
    intermediate_size: Size
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    attention_bias: Flag = True
    layer_types: Sequence[AttentionType] | None = None
    sliding_window: Size | None = 128
    rope_theta: Positive = 150_000
    rope_parameters: RopeConfig = RopeConfig(
        rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
    )
    num_local_experts: Size = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Size = 4
    swiglu_limit: Positive = 7
    swiglu_alpha: Positive = 1.702

    @property
    def activation(self) -> Activation:
        return Activation("clamped_silu", self.swiglu_limit, self.swiglu_alpha, up_offset=1)

    def window(self, index: int) -> int | None:
        usual = "full_attention" if index % 2 else "sliding_attention"
        return self.sliding_window if self.type_of_layer(index, usual) == "sliding_attention" else None


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        name, bias, count = f"{prefix}.self_attn", config.attention_bias, config.num_local_experts
        attention = Attention.load(build, name, window=config.window(index), bias=bias, output_bias=bias)
        sinks = build.floats(f"{name}.sinks", Heads.split(build).queries)
        router = build.chooser(*build.stacked(f"{prefix}.mlp", {"router": count}, build.hidden, bias=True))
        is_split = f"{prefix}.mlp.experts.down_proj.bias" in build.weights
        experts = (_load_split_experts if is_split else _load_experts)(build, config, f"{prefix}.mlp.experts")
        return (
            replace(attention, params=replace(attention.params, sinks=sinks)),
            MoE.of(build, router, Routing(config.num_experts_per_tok, normalize=True), experts),
        )

    return Decoder.load(build, load_layer)


def _load_experts(build: LayerBuilder, config: Config, prefix: str) -> Experts:
    count, width = config.num_local_experts, build.ranks.width("intermediate_size", config.intermediate_size)

    def take(name: str, outputs: Dim, inputs: Dim) -> tuple[Weight, Tensor]:
        bias = build.bias(f"{name}_bias", count, outputs, inputs=inputs)
        if f"{name}_blocks" in build.weights:
            return build.weights.stack(name, count, outputs, inputs), bias
        return build.weights.take(name, count, inputs, outputs).mT, bias

    weight, bias = take(f"{prefix}.gate_up_proj", width * 2, build.hidden)
    gates_first = (
        torch.arange(weight.shape[1]).view(-1, 2).T.flatten()
    )  # they are stored in turn with the up rows
    gate_up = build.matrix(weight[:, gates_first], bias[:, gates_first], gate=config.activation)
    return Experts(gate_up, build.matrix(*take(f"{prefix}.down_proj", build.hidden, width)), count)


def _load_split_experts(build: LayerBuilder, config: Config, prefix: str) -> Experts:
    """As llama.cpp's converter leaves them: gate and up apart, and a row for each output."""
    count, width = config.num_local_experts, build.ranks.width("intermediate_size", config.intermediate_size)

    def take(outputs: dict[str, Dim], inputs: Dim) -> tuple[Weight, Tensor]:
        biases = [
            build.bias(f"{prefix}.{name}.bias", count, size, inputs=inputs) for name, size in outputs.items()
        ]
        return build.stacks(prefix, count, outputs, inputs), torch.cat(biases, 1)

    gate_up = build.matrix(
        *take({"gate_proj": width, "up_proj": width}, build.hidden), gate=config.activation
    )
    return Experts(gate_up, build.matrix(*take({"down_proj": build.hidden}, width)), count)


def gguf_fields(file: ModelKeys) -> Fields:
    return {"layer_types": window_pattern(file, 2)} | {"rope_parameters": rope_of(file) | {"truncate": False}}


GGUF = GgufForm(
    {
        **EXPERT_KEYS,
        "num_local_experts": "expert_count",
        "intermediate_size": "expert_feed_forward_length",
        "sliding_window": "attention.sliding_window",
    },
    gguf_fields,
    lambda _: {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        **mlp_names("mlp.experts", "_exps"),
    },
)
