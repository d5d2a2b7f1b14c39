"""Granite: Llama with factors on its embedding, its scores, each block's result and its logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Positive
from kvrelay_kernels.interface import Ops
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.families import llama
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(llama.Config):
    embedding_multiplier: Positive = 1
    attention_multiplier: Positive = 1  # in place of 1 / sqrt(head_dim)
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1  # a divisor


@dataclass(frozen=True)
class Scaled:
    block: Block
    factor: float

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        ops.scale(out := self.block(ops, x, context), self.factor)
        return out


def load_with(build: LayerBuilder, config: Config, load_mlp: Callable[[str], Block]) -> Model:
    """`load_mlp` takes a layer's prefix."""

    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        scale, bias = config.attention_multiplier, config.attention_bias
        attention = Attention.load(build, f"{prefix}.self_attn", scale=scale, bias=bias, output_bias=bias)
        return Scaled(attention, config.residual_multiplier), Scaled(
            load_mlp(prefix), config.residual_multiplier
        )

    model = Decoder.load(build, load_layer, embedding_scale=config.embedding_multiplier)
    return replace(model, final_norm=model.final_norm / config.logits_scaling)  # the head is linear


def load(build: LayerBuilder, config: Config) -> Model:
    def load_mlp(prefix: str) -> Block:
        return Mlp.load(build, f"{prefix}.mlp", config.intermediate_size, bias=config.mlp_bias)

    return load_with(build, config, load_mlp)


def gguf_fields(file: ModelKeys) -> Fields:
    file.expect("rope.scaling.finetuned", True)  # in Granite's files, false means that there is no rope
    if file.get("expert_count"):  # a dense Granite 4 has this key too, for its only MLP
        file.expect("expert_shared_feed_forward_length", 0)
    head_dim = file.size("embedding_length") // file.size("attention.head_count")
    return {
        "attention_multiplier": file.get("attention.scale")
        or file.size("attention.key_length", head_dim) ** -0.5
    }


GGUF = GgufForm(
    {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    gguf_fields,
    llama.gguf_names,
)
