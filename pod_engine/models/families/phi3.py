"""Phi-3 and Phi-4: Mistral with fused projections, a rope on part of each head, and LongRoPE."""

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Positive, RopeConfig, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Block, Model
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.attention import Attention, Heads
from pod_engine.models.layers.decoder import Decoder
from pod_engine.models.layers.mlp import Mlp


class Config(ModelConfig):
    has_partial_rope = True

    intermediate_size: Size
    rms_norm_eps: Positive = 1e-5
    original_max_position_embeddings: Size | None = 4096
    sliding_window: Size | None = None

    @property
    def rope(self) -> RopeConfig:
        """The first checkpoints had other names for LongRoPE."""
        rope = super().rope
        return rope.model_copy(update={"rope_type": "longrope"}) if rope.rope_type in ("su", "yarn") else rope


def load(build: LayerBuilder, config: Config) -> Model:
    def load_layer(index: int, prefix: str) -> tuple[Block, Block]:
        queries, keys, values = Heads.split(build).projections.values()
        qkv = build.linear(f"{prefix}.self_attn", {"qkv_proj": queries + keys + values}, build.hidden)
        return (
            Attention.load(build, f"{prefix}.self_attn", qkv=qkv, window=config.sliding_window),
            Mlp.load(build, f"{prefix}.mlp", config.intermediate_size, fused=True),
        )

    return Decoder.load(build, load_layer)


def gguf_fields(file: ModelKeys) -> Fields:
    file.expect("rope.scaling.type", "none", "linear", "longrope")
    return {"sliding_window": file.get("attention.sliding_window") or None}


GGUF = GgufForm(
    {"sliding_window": "attention.sliding_window"},
    gguf_fields,
    lambda _: {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
)
