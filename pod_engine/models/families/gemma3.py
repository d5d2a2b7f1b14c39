"""Gemma 3: five layers with a window to each full one, and a norm both before and after each block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Flag, Positive, RopeConfig, Size
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import GELU, Activation, Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import AttentionType, ModelConfig
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.gguf_form import Fields, GgufForm, window_pattern
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.weights.gguf_names import minus_one


class RopeByLayerType(RopeConfig):
    full_attention: RopeConfig | None = None
    sliding_attention: RopeConfig | None = None


class GemmaConfig(ModelConfig):
    """What Gemma 3 and Gemma 4 have in common."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: Flag = True
    attention_bias: Flag = False
    layer_types: Sequence[AttentionType] | None = None
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    final_logit_softcapping: Positive | None = None
    rope_parameters: RopeByLayerType = RopeByLayerType()
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    @property
    def activation(self) -> Activation:
        return GELU

    def slides(self, index: int) -> bool:
        usual = "sliding_attention" if (index + 1) % self.sliding_window_pattern else "full_attention"
        return self.type_of_layer(index, usual) == "sliding_attention"

    def rope_of(self, index: int) -> RopeConfig:
        """In the older form of the config, the one set of rope settings is for the full layers."""
        if self.slides(index):
            return self.filled(
                self.rope_parameters.sliding_attention or RopeConfig(), self.rope_local_base_freq
            )
        return self.filled(
            self.rope_scaling or self.rope_parameters.full_attention or self.rope_parameters, self.rope_theta
        )

    def capped(self, head: Matrix) -> Matrix:
        cap = self.final_logit_softcapping
        return replace(head, activation=Activation("soft_cap", cap)) if cap else head


class Config(GemmaConfig):
    norm_offset = 1

    num_hidden_layers: Size = 26
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: Literal[False] = False


@dataclass(frozen=True)
class PostNorm:
    block: Block
    weight: Tensor
    eps: float

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        return ops.add_rms_norm(self.block(ops, x, context), None, self.weight, self.eps)


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        attention = Attention.load(
            build,
            f"{prefix}.self_attn",
            rotation=build.rotation(config.head_width, config.rope_of(index)),
            window=config.sliding_window if config.slides(index) else None,
            scale=config.query_pre_attn_scalar**-0.5,
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
        )
        mlp = Mlp.load(build, f"{prefix}.mlp", config.intermediate_size)
        return (
            PostNorm(attention, build.norm(f"{prefix}.post_attention_layernorm"), build.eps),
            PostNorm(mlp, build.norm(f"{prefix}.post_feedforward_layernorm"), build.eps),
        )

    model = Decoder.load(
        build, load_layer, embedding_scale=build.hidden**0.5, mlp_norm="pre_feedforward_layernorm"
    )
    return replace(model, head=config.capped(model.head))


def gguf_fields(file: ModelKeys) -> Fields:
    """The file has no scale for the scores. It is the heads' width, except in the 27B with its 62 layers."""
    head_dim, width = file.size("attention.key_length"), file.size("embedding_length")
    scalar = width // file.size("attention.head_count") if file.num_layers == 62 else head_dim
    return gguf_windows(file) | {"query_pre_attn_scalar": scalar}


def gguf_windows(file: ModelKeys) -> Fields:
    return {
        "layer_types": window_pattern(file, 6),
        "sliding_window": file.get("attention.sliding_window") or None,
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }


GGUF_NORMS = {
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
GGUF = GgufForm(
    {
        "sliding_window": "attention.sliding_window",
        "rope_local_base_freq": "rope.freq_base_swa",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    gguf_fields,
    lambda _: {ours: minus_one(theirs) for ours, theirs in GGUF_NORMS.items()},
)
