"""Qwen3-Next: Qwen3.5 with experts, and with a delta net's projections fused for each key head."""

from dataclasses import replace

import torch
from torch import Tensor

from kvrelay_core.model_config import Flag, Size
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, Model
from pod_engine.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.delta_net import DeltaHeads
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.weights.gguf_names import Names


class Config(qwen3_moe.ExpertsConfig, qwen3_5.HybridConfig):
    intermediate_size: Size = 5632
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: Flag = True


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        mixer = qwen3_5.load_token_mixer(build, config, index, prefix, _load_fused_inputs)
        if config.has_experts(index) or index == config.num_hidden_layers:
            return mixer, qwen3_moe.load_moe(
                build, config, f"{prefix}.mlp", config.shared_expert_intermediate_size
            )
        return mixer, Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)

    return Decoder.load(build, load_layer)


def _load_fused_inputs(build: LayerBuilder, prefix: str, heads: DeltaHeads) -> tuple[Matrix, Matrix, Matrix]:
    def regrouped(name: str, *widths: int) -> tuple[Weight, list[Tensor]]:
        """A projection with sections of these widths for each key head in turn, and each section's rows."""
        weight = build.weight(f"{prefix}.{name}", heads.keys * sum(widths), build.hidden)
        by_head = torch.arange(len(weight)).view(len(heads.keys), -1)
        return weight, [rows.flatten() for rows in torch.split(by_head, list(widths), dim=1)]

    values = heads.group * heads.value_dim
    rates, rate_rows = regrouped("in_proj_ba", heads.group, heads.group)
    if f"{prefix}.in_proj_z.weight" in build.weights:  # llama.cpp's converter has regrouped it already
        qkv = build.weight(f"{prefix}.in_proj_qkv", heads.qkv_rows, build.hidden)
        gates = build.weight(f"{prefix}.in_proj_z", heads.keys * values, build.hidden)
    else:
        qkvz, (*qkv_rows, gate_rows) = regrouped("in_proj_qkvz", heads.key_dim, heads.key_dim, values, values)
        qkv, gates = qkvz[torch.cat(qkv_rows)], qkvz[gate_rows]
    return build.matrix(qkv), build.matrix(rates[torch.cat(rate_rows)]), build.matrix(gates)


def gguf_names(config: Config) -> Names:
    return {
        **qwen3_5.gguf_names(config, tiled=False),
        **qwen3_moe.GGUF_NAMES,
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_qkvz": "ssm_in",  # in older files
    }


GGUF = replace(qwen3_5_moe.GGUF, names=gguf_names)
