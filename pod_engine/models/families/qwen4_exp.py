"""Qwen3.8-Flash-Next: Qwen3.5 with experts, sparse attention, several residual streams and n-gram tables."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Flag, Positive, Size, WholeNumbers
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from pod_engine.models.gguf_form import Fields, GgufForm
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.delta_net import DeltaNet
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head
from pod_engine.models.layers.hyper_connections import HyperConnection, StreamReader, StreamsConfig
from pod_engine.models.layers.indexer import IndexerConfig, KeySelector
from pod_engine.models.layers.mtp import MtpInputs, StreamsMtp, find_mtp
from pod_engine.models.layers.ngram_embedding import NgramEmbedding
from pod_engine.models.ngram_input import NgramInput
from pod_engine.models.weights.gguf_names import (
    Names,
    Origin,
    minus_one,
)
from pod_engine.models.weights.ngram_tables import NgramConfig


class Config(StreamsConfig, IndexerConfig, qwen3_moe.ExpertsConfig, qwen3_5.HybridConfig):
    partial_rotary_factor: Positive = 1
    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    norm_topk_prob: Flag = True
    shared_expert_intermediate_size: Size
    ple_layer_ids: WholeNumbers = []  # the layers that have a table, counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: Size = 3
    heads_per_ngram: Size = 8

    @property
    def ngrams(self) -> NgramConfig:
        layers, num_heads = (
            sorted({number - 1 for number in self.ple_layer_ids}),
            (self.ngram_size - 1) * self.heads_per_ngram,
        )
        return NgramConfig(
            layers, self.ngram_size, num_heads, self.ple_embed_dim or self.hidden_size, self.eos_token_id[0]
        )

    @model_validator(mode="after")
    def _check_ngrams(self) -> Self:
        if numbers := self.ple_layer_ids:
            count, eos = self.num_hidden_layers, self.eos_token_id
            require(1 <= min(numbers) <= max(numbers) <= count, f"ple_layer_ids must be from 1 to {count}")
            require(2 <= self.ngram_size <= 16, "ngram_size must be from 2 to 16")
            require(
                eos and 0 <= eos[0] < self.vocab_size, "n-grams need an eos_token_id within the vocabulary"
            )
            heads = self.ngrams.num_heads
            require(
                self.ngrams.width % heads == 0,
                f"ple_embed_dim must be a multiple of the {heads} n-gram heads",
            )
        return self


@dataclass(frozen=True)
class Qwen4Exp:
    embedding: Embedding
    head: Matrix
    ngram_input: NgramInput | None
    updates: list[HyperConnection | NgramEmbedding]
    final_reader: StreamReader

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        if self.ngram_input:
            self.ngram_input.request(ops, context.batch)
        streams = ops.repeat(self.embedding(ops, context), self.final_reader.norm.num_streams)
        return self.run_updates(ops, streams, context)

    def run_updates(self, ops: Ops, streams: Tensor, context: ForwardContext) -> Tensor:
        for update in self.updates:
            update(ops, streams, context)
        return self.final_reader(ops, context.give_hidden(ops, streams))[0]


def load(build: LayerBuilder, config: Config) -> Model:
    source = NgramInput(config.ngrams, config.vocab_size) if config.ple_layer_ids else None
    build.side_input = source or build.side_input
    embedding, head = load_embedding_and_head(build)
    updates: list[HyperConnection | NgramEmbedding] = []
    for index, prefix in build.layers():
        if source and index in source.ngrams.layers:
            taps = config.ple_conv_kernel_size
            updates.append(NgramEmbedding.load(build, f"{prefix}.ple", source, index, config.hc_count, taps))
        updates += _load_layer(build, config, index, prefix)
    final_reader = StreamReader.load(build, "model.hyper_connection_mixer", config)
    if build.wants_mtp:
        with build.mtp_layer() as index:
            prefix = find_mtp(build)
            inputs = MtpInputs.load(build, prefix, embedding, config.hc_count, shares_gains=False)
            reader = StreamReader.load(build, f"{prefix}.hyper_connection_mixer", config)
            layer = Qwen4Exp(embedding, head, None, [*_load_layer(build, config, index, prefix)], reader)
            build.mtp = StreamsMtp.load(build, prefix, inputs, layer.run_updates, head)
    return Qwen4Exp(embedding, head, source, updates, final_reader)


def _load_layer(build: LayerBuilder, config: Config, index: int, prefix: str) -> list[HyperConnection]:
    mixer = _load_token_mixer(build, config, index, prefix)
    moe = qwen3_moe.load_moe(build, config, f"{prefix}.mlp", config.shared_expert_intermediate_size)
    return [
        HyperConnection.load(build, f"{prefix}.attn_hyper_connection", config, mixer),
        HyperConnection.load(build, f"{prefix}.mlp_hyper_connection", config, moe),
    ]


def _load_token_mixer(build: LayerBuilder, config: Config, index: int, prefix: str) -> Block:
    if not config.attends(index):
        return DeltaNet.load(
            build, f"{prefix}.linear_attn", config, sigmoid_gate=config.output_gate_type == "sigmoid"
        )
    selector = KeySelector.load(build, f"{prefix}.self_attn.indexer", config)
    return Attention.load_gated(build, f"{prefix}.self_attn", bias=config.attention_bias, selector=selector)


def gguf_fields(file: ModelKeys) -> Fields:
    layers = file.many("ple.layers", int, [])
    if len(layers) > 1:
        file.refuse("ple.layers", "one layer, since the file has one table")
    fields = qwen3_5_moe.GGUF.derive(file) | {
        "output_gate_type": "sigmoid",
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": max(file.of_layers("attention.compress_ratios", int)),
        "ple_layer_ids": [index + 1 for index in layers],
    }
    if layers:
        num_heads = (file.size("ple.ngram_size") - 1) * file.size("ple.heads_per_ngram")
        fields["ple_embed_dim"] = num_heads * file.size("embedding_length_per_layer_input")
    return fields


def gguf_names(config: Config) -> Names:
    names = {
        **qwen3_5_moe.GGUF.names(config),
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "ple.conv1d": "ple_conv1d",
        **{f"ple.norm_{name}": minus_one(f"ple_norm_{name}") for name in ("key", "query", "conv")},
    }
    for name in "qk":
        names[f"self_attn.indexer.index_{name}_proj"] = f"indexer.{name}_proj"
        names[f"self_attn.indexer.{name}_layernorm"] = minus_one(f"indexer.{name}_norm")
    readers = {
        "attn_hyper_connection": "hc_attn",
        "mlp_hyper_connection": "hc_ffn",
        "model.hyper_connection_mixer": "output_hc",
    }
    for ours, theirs in readers.items():
        names |= {
            f"{ours}.hc_norm": minus_one(f"{theirs}_norm"),
            f"{ours}.input_mix_weight_down": f"{theirs}_down",
            f"{ours}.input_mix_weight_up": f"{theirs}_up",
            f"{ours}.block_inject_weight": f"{theirs}_inject",
        }
    for number in config.ple_layer_ids:
        table = f"model.layers.{number - 1}.ple.ple_embedding"
        names |= {
            f"{table}.ngram_embedding": "per_layer_token_embd",
            f"{table}.layer_multipliers": Origin("ple.layer_multipliers", is_key=True),
            f"{table}.ngram_heads_offsets": Origin("ple.head_offsets", is_key=True),
            f"{table}.ngram_heads_vocab_sizes": Origin("ple.head_vocab_sizes", is_key=True),
        }
    return names


GGUF = GgufForm(
    {
        **qwen3_5_moe.GGUF.keys,
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
        "indexer_compress_ratio": "attention.compress_ratios",
        "ple_layer_ids": "ple.layers",
        "ple_conv_kernel_size": "ple.conv_kernel",
        "ngram_size": "ple.ngram_size",
        "heads_per_ngram": "ple.heads_per_ngram",
        "eos_token_id": "ple.eos_token_id",
    },
    gguf_fields,
    gguf_names,
)
