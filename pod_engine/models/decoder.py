"""The pre-norm decoder: Llama, Qwen2, Qwen3, Qwen3-MoE and Qwen3.5, which differ only in their blocks."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.attention import Attention
from pod_engine.models.delta_net import DeltaNet
from pod_engine.models.mlp import Mixture, Mlp
from pod_engine.models.parts import Block, Embedder, ForwardContext, Parts


@dataclass(frozen=True)
class Decoder:
    embedding: Embedder
    head: Matrix
    blocks: list[tuple[Tensor, Block]]  # each with the weight of its norm
    final_norm: Tensor
    eps: float

    @classmethod
    def load(cls, parts: Parts) -> "Decoder":
        blocks = []
        for index in range(parts.config.size("num_hidden_layers")):
            prefix = f"model.layers.{index}"
            blocks += [
                (parts.norm(f"{prefix}.input_layernorm", parts.hidden), load_token_mixer(parts, index)),
                (parts.norm(f"{prefix}.post_attention_layernorm", parts.hidden), _load_mlp(parts, index)),
            ]
        return cls(*parts.embedding_and_head(), blocks, parts.norm("model.norm", parts.hidden), parts.eps)

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        residual, update = self.embedding(ops, context), None
        for norm, block in self.blocks:
            update = block(ops, ops.add_rms_norm(residual, update, norm, self.eps), context)
        return ops.add_rms_norm(residual, update, self.final_norm, self.eps)


def load_token_mixer(parts: Parts, index: int) -> Block:
    if parts.config.layer_types[index] == "attention":
        return Attention.load(parts, f"model.layers.{index}.self_attn")
    return DeltaNet.load(parts, f"model.layers.{index}.linear_attn")


def _load_mlp(parts: Parts, index: int) -> Block:
    config, prefix = parts.config, f"model.layers.{index}.mlp"
    if (
        config.architecture == "qwen3_moe"
        and index not in config.whole_numbers("mlp_only_layers")
        and (index + 1) % config.size("decoder_sparse_step", 1) == 0
    ):
        return Mixture.load(parts, prefix)
    return Mlp.load(parts, prefix, config.size("intermediate_size"))
