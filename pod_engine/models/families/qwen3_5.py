"""Qwen3.5: three gated delta nets to each layer of gated attention."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Flag, Positive, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.delta_net import DeltaNet, DeltaNetConfig, InputLoader, load_separate_inputs
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.weights.gguf_names import (
    MTP_NORMS,
    Names,
    Origin,
    minus_one,
)


class HybridConfig(DeltaNetConfig, ModelConfig):
    """What the Qwen families with delta nets have in common."""

    norm_offset = 1
    has_partial_rope = True

    head_dim: Size = 256
    attention_bias: Flag = False
    partial_rotary_factor: Positive = 0.25
    layer_types: (
        Sequence[Literal["linear_attention", "full_attention", "qwen_sparse_attention", "indexed_attention"]]
        | None
    ) = None
    full_attention_interval: Size = 4

    def attends(self, index: int) -> bool:
        if index == self.num_hidden_layers:  # the MTP layer
            return True
        usual = "linear_attention" if (index + 1) % self.full_attention_interval else "full_attention"
        return self.type_of_layer(index, usual) != "linear_attention"


class Config(HybridConfig):
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4


def load_token_mixer(
    build: LayerBuilder,
    config: HybridConfig,
    index: int,
    prefix: str,
    load_inputs: InputLoader = load_separate_inputs,
) -> Block:
    if config.attends(index):
        return Attention.load_gated(build, f"{prefix}.self_attn", bias=config.attention_bias)
    return DeltaNet.load(build, f"{prefix}.linear_attn", config, load_inputs=load_inputs)


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        mixer = load_token_mixer(build, config, index, prefix)
        return mixer, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)


def gguf_fields(file: ModelKeys) -> Fields:
    fields: Fields = {"linear_value_head_dim": file.size("ssm.inner_size") // file.size("ssm.time_step_rank")}
    if "attention.recurrent_layers" in file:
        recurrent = file.of_layers("attention.recurrent_layers", bool)
        fields["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    return fields


def gguf_names(config: HybridConfig, *, tiled: bool = True) -> Names:
    """A tiled file has every key head's first value head, then every key head's second, and so on."""
    num_keys, num_values = config.linear_num_key_heads, config.linear_num_value_heads
    first_value = 2 * num_keys * config.linear_key_head_dim

    def values(size: int) -> Tensor:
        places = torch.arange(size)
        return (
            places.view(num_values // num_keys, num_keys, -1).transpose(0, 1).flatten() if tiled else places
        )

    def qkv(size: int) -> Tensor:
        return torch.cat([torch.arange(first_value), first_value + values(size - first_value)])

    return {
        "model.norm": minus_one("output_norm"),
        "input_layernorm": minus_one("attn_norm"),
        "post_attention_layernorm": minus_one("post_attention_norm"),
        **{name: minus_one(stored) for name, stored in MTP_NORMS.items()},
        "self_attn.q_norm": minus_one("attn_q_norm"),
        "self_attn.k_norm": minus_one("attn_k_norm"),
        "linear_attn.in_proj_qkv": Origin("attn_qkv", qkv),
        "linear_attn.in_proj_z": Origin("attn_gate", values),
        "linear_attn.in_proj_a": Origin("ssm_alpha", values),
        "linear_attn.in_proj_b": Origin("ssm_beta", values),
        "linear_attn.conv1d": Origin("ssm_conv1d", qkv),
        "linear_attn.A_log": Origin("ssm_a", values, restore=lambda rates: (-rates).log()),
        "linear_attn.dt_bias": Origin("ssm_dt.bias", values),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": Origin("ssm_out", columns=values),
    }


GGUF = GgufForm(
    {
        "full_attention_interval": "full_attention_interval",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_key_head_dim": "ssm.state_size",
        "linear_conv_kernel_dim": "ssm.conv_kernel",
    },
    gguf_fields,
    gguf_names,
)
