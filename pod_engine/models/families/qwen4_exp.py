"""Qwen3.8-Flash-Next: Qwen3.5 with experts, sparse attention, several residual streams and n-gram tables."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor

from kvrelay_core.model_config import Flag, Positive, Size, WholeNumbers
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.families import qwen3_5, qwen3_moe
from pod_engine.models.layers.attention import Attention
from pod_engine.models.layers.delta_net import DeltaNet
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head
from pod_engine.models.layers.hyper_connections import HyperConnection, StreamReader, StreamsConfig
from pod_engine.models.layers.indexer import IndexerConfig, KeySelector
from pod_engine.models.layers.ngram_embedding import NgramEmbedding
from pod_engine.models.ngram_input import NgramInput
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
        for update in self.updates:
            update(ops, streams, context)
        return self.final_reader(ops, streams)[0]


def load(build: LayerBuilder, config: Config) -> Model:
    source = NgramInput(config.ngrams, config.vocab_size) if config.ple_layer_ids else None
    build.side_input = source or build.side_input
    updates: list[HyperConnection | NgramEmbedding] = []
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}"
        if source and index in source.ngrams.layers:
            taps = config.ple_conv_kernel_size
            updates.append(NgramEmbedding.load(build, f"{prefix}.ple", source, index, config.hc_count, taps))
        mixer = _load_token_mixer(build, config, index, prefix)
        moe = qwen3_moe.load_moe(build, config, f"{prefix}.mlp", config.shared_expert_intermediate_size)
        updates.append(HyperConnection.load(build, f"{prefix}.attn_hyper_connection", config, mixer))
        updates.append(HyperConnection.load(build, f"{prefix}.mlp_hyper_connection", config, moe))
    final_reader = StreamReader.load(build, "model.hyper_connection_mixer", config)
    return Qwen4Exp(*load_embedding_and_head(build), source, updates, final_reader)


def _load_token_mixer(build: LayerBuilder, config: Config, index: int, prefix: str) -> Block:
    if not config.attends(index):
        return DeltaNet.load(
            build, f"{prefix}.linear_attn", config, sigmoid_gate=config.output_gate_type == "sigmoid"
        )
    selector = KeySelector.load(build, f"{prefix}.self_attn.indexer", config)
    return Attention.load_gated(build, f"{prefix}.self_attn", bias=config.attention_bias, selector=selector)
