"""DeepSeek V4: windows with compressed pasts, mixed residual streams, and some experts chosen by token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from kvrelay_core.model_config import Count, Positive, RopeConfig, Section, Size
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Activation, Matrix, Routing, Score
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig, require
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.layers.compressed_attention import CompressedAttention, CompressedConfig
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head
from pod_engine.models.layers.mixed_streams import MixingConfig, StreamMixer
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.layers.moe import MoE, load_experts
from pod_engine.models.layers.mtp import MtpInputs, StreamsMtp, find_mtp

LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_TYPES: dict[int, LayerType] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}

# From DeepSeek's names to those of transformers' modules, in turn. transformers saves a mix of the two.
RENAMES = {
    r"^(?=layers\.|norm\.|embed|hc_head)": "model.",
    r"^head\.": "lm_head.",
    r"\.embed\.": ".embed_tokens.",
    r"\.hc_head_": ".hc_head.hc_",
    r"(\.w\w+|\.[eh]_proj)\.scale$": r"\1.weight_scale_inv",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"(self_attn\.(.*\.)?)norm\.": r"\1kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.ffn\.": ".mlp.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class RopeByUse(RopeConfig):
    main: RopeConfig | None = None
    compress: RopeConfig | None = None


class Rates(Section):
    compressed_sparse_attention: Size = 4
    heavily_compressed_attention: Size = 128


class Config(CompressedConfig, MixingConfig, ModelConfig):  # type: ignore[misc]
    """Of each pair of fields that say the same, transformers writes the first and DeepSeek the second."""

    has_partial_rope = True

    head_dim: Size | None = 512
    hidden_act: Literal["silu"] = "silu"
    layer_types: Sequence[LayerType] | None = None
    compress_ratios: Sequence[Literal[0, 4, 128]] | None = None  # those of draft layers follow
    compress_rates: Rates = Rates()
    partial_rotary_factor: Positive = 1 / 8
    qk_rope_head_dim: Size | None = None
    rope_parameters: RopeByUse = RopeByUse()
    compress_rope_theta: Positive = 160_000
    mlp_layer_types: Sequence[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3
    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    mlp_bias: Literal[False] = False
    scoring_func: Score = "sqrtsoftplus"
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10

    @property
    def activation(self) -> Activation:
        return Activation("clamped_silu", self.swiglu_limit)

    def attention_type(self, index: int) -> str:
        if index == self.num_hidden_layers:  # the MTP layer
            return _TYPES[(*(self.compress_ratios or ())[index:], 0)[0]]
        usual = 4 if index > 2 and index % 2 else 128
        return self.type_of_layer(
            index, _TYPES[self.compress_ratios[index] if self.compress_ratios else usual]
        )

    def is_hashed(self, index: int) -> bool:
        return index < self.num_hidden_layers and (
            self.mlp_layer_types[index] == "hash_moe"
            if self.mlp_layer_types
            else index < self.num_hash_layers
        )

    def rope_of(self, *, compresses: bool) -> RopeConfig:
        """In DeepSeek's form, the one scaling is for the layers that compress, and has no gain."""
        share, nested = self.partial_rotary_factor, self.rope_parameters
        if self.qk_rope_head_dim and "partial_rotary_factor" not in self.model_fields_set:
            share = self.qk_rope_head_dim / self.head_width
        theta = self.compress_rope_theta if compresses else self.rope_theta
        if nested.main and nested.compress:
            return self.filled(nested.compress if compresses else nested.main, theta)
        rope = self.stored_rope if compresses else RopeConfig()
        gain = rope.attention_factor or 1
        own = {"rope_theta": theta, "partial_rotary_factor": share, "attention_factor": gain}
        return self.filled(rope.model_copy(update=own), theta)

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        count = self.num_hidden_layers
        for name in ("compress_ratios", "mlp_layer_types"):
            listed = getattr(self, name)
            require(not listed or len(listed) >= count, f"{name} must list {count} layers")
        return self


@dataclass(frozen=True)
class DeepseekV4:
    embedding: Embedding
    head: Matrix
    blocks: list[tuple[StreamMixer, Block]]
    final_mixer: StreamMixer

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        streams = ops.repeat(self.embedding(ops, context), self.final_mixer.mixing.num_streams)
        return self.run_blocks(ops, streams, context)

    def run_blocks(self, ops: Ops, streams: Tensor, context: ForwardContext) -> Tensor:
        for mixer, block in self.blocks:
            x, logits = mixer.read(ops, streams)
            ops.mix_streams(streams, logits, mixer.mixing, block(ops, x, context))
        return self.final_mixer.read(ops, context.give_hidden(ops, streams))[0]


def load(build: LayerBuilder, config: Config) -> Model:
    build.weights.rename(RENAMES)
    embedding, head = load_embedding_and_head(build)
    blocks = [each for index, prefix in build.layers() for each in _load_layer(build, config, index, prefix)]
    final_mixer = StreamMixer.load(build, "model.hc_head.hc_", "model.norm", config, writes=False)
    if build.wants_mtp:
        with build.mtp_layer() as index:
            prefix = find_mtp(build)
            inputs = MtpInputs.load(build, prefix, embedding, config.hc_mult)
            mixer = StreamMixer.load(build, f"{prefix}.hc_head.hc_", f"{prefix}.norm", config, writes=False)
            layer = DeepseekV4(embedding, head, _load_layer(build, config, index, prefix), mixer)
            build.mtp = StreamsMtp.load(build, prefix, inputs, layer.run_blocks, head)
    return DeepseekV4(embedding, head, blocks, final_mixer)


def _load_layer(
    build: LayerBuilder, config: Config, index: int, prefix: str
) -> list[tuple[StreamMixer, Block]]:
    return [
        (StreamMixer.load(build, f"{prefix}.{stem}.", f"{prefix}.{norm}", config), block)
        for stem, norm, block in (
            ("attn_hc", "input_layernorm", _load_attention(build, config, index, f"{prefix}.self_attn")),
            ("ffn_hc", "post_attention_layernorm", _load_moe(build, config, index, f"{prefix}.mlp")),
        )
    ]


def _load_attention(build: LayerBuilder, config: Config, index: int, prefix: str) -> Block:
    kind = config.attention_type(index)
    build.require(
        index < config.num_hidden_layers or kind == _TYPES[0], "an MTP layer whose compress_ratios is not 0"
    )
    ratio = getattr(config.compress_rates, kind, 0)
    rotation = build.rotation(config.head_width, config.rope_of(compresses=bool(ratio)))
    return CompressedAttention.load(build, prefix, config, rotation, ratio, sparse=kind == _TYPES[4])


def _load_moe(build: LayerBuilder, config: Config, index: int, prefix: str) -> Block:
    count, size, top_k = config.n_routed_experts, config.moe_intermediate_size, config.num_experts_per_tok
    router = build.chooser(build.floats(f"{prefix}.gate.weight", count, build.hidden), dtype=torch.float32)
    routing = Routing(
        top_k, True, config.scoring_func, scales=build.constant(count, config.routed_scaling_factor)
    )
    if config.is_hashed(index):
        table = build.indexes(f"{prefix}.gate.tid2eid", config.vocab_size, top_k, below=count)
        routing = replace(routing, table=table)
    else:
        routing = replace(routing, bias=build.floats(f"{prefix}.gate.e_score_correction_bias", count))
    shared = Mlp.load(build, f"{prefix}.shared_experts", size, field="moe_intermediate_size")
    return replace(MoE.of(build, router, routing, load_experts(build, prefix, count, size)), shared=shared)
