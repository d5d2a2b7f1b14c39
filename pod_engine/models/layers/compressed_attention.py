"""Attention to a short window of tokens and to compressed groups of all earlier ones.

One vector is the key and the value of all heads. Ranks divide the heads by output group, and each computes
the same window, entries and selection.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from kvrelay_core.model_config import Section, Size
from kvrelay_kernels import fused
from kvrelay_kernels.interface import Entries, Ops, Selection
from kvrelay_kernels.weights import AttentionParams, Compressor, LatentRope, Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.attention import MAX_HEAD_DIM
from pod_engine.models.layers.entries import EntryCache
from pod_engine.models.layers.latent_attention import QueryLatent


class CompressedConfig(Section):
    num_attention_heads: Size
    num_key_value_heads: Literal[1] | None = 1
    q_lora_rank: Size = 1024
    sliding_window: Size = 128
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        return self


@dataclass(frozen=True)
class EntryWriter:
    """Compresses each group of tokens into an entry. A state holds what an unfinished group has so far."""

    inputs: Matrix
    compressor: Compressor
    state: slice
    rope: LatentRope
    cache: EntryCache

    @classmethod
    def load(
        cls, build: LayerBuilder, prefix: str, rotation: Tensor, dim: int, ratio: int, *, overlaps: bool
    ) -> "EntryWriter":
        """An entry that `overlaps` also pools the group before its own."""
        width = dim * (1 + overlaps)
        weight, _ = build.stacked(prefix, {"kv_proj": width, "gate_proj": width}, build.hidden)
        return cls(
            inputs=build.chooser(weight),
            compressor=Compressor(build.floats(f"{prefix}.position_bias", ratio, width), dim),
            state=build.cache.add_state([3 * width]),
            rope=LatentRope(rotation, build.norm(f"{prefix}.kv_norm", dim), build.eps),
            cache=EntryCache.add(build, dim, ratio=ratio),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Entries:
        entries, states = self.cache.entries(context), context.states[:, self.state]
        pooled = ops.compress(ops.linear(x, self.inputs), self.compressor, states, context.batch)
        ops.store_entries(pooled, self.rope, entries)
        return entries


@dataclass(frozen=True)
class EntrySelector:
    """The indexer. It leaves out the factors that all of a row's scores share, which change no ranking."""

    keys: EntryWriter
    queries: Matrix
    rope: LatentRope
    weights: Matrix
    count: int

    @classmethod
    def load(
        cls, build: LayerBuilder, prefix: str, config: CompressedConfig, rotation: Tensor, ratio: int
    ) -> "EntrySelector":
        dim, heads = config.index_head_dim, config.index_n_heads
        build.require(2 * rotation.shape[2] <= dim, "a rope that is wider than index_head_dim")
        return cls(
            keys=EntryWriter.load(build, prefix, rotation, dim, ratio, overlaps=True),
            queries=build.chooser(build.weight(f"{prefix}.q_b_proj", heads * dim, config.q_lora_rank)),
            rope=LatentRope(rotation),
            weights=build.chooser(build.weight(f"{prefix}.scorer.weights_proj", heads, build.hidden)),
            count=config.index_topk,
        )

    def __call__(self, ops: Ops, x: Tensor, query_latent: Tensor, context: ForwardContext) -> Selection:
        queries, weights = ops.linear(query_latent, self.queries), ops.linear(x, self.weights)
        return ops.select_entries(queries, weights, self.rope, self.keys(ops, x, context), self.count)


@dataclass(frozen=True)
class CompressedAttention:
    window: EntryCache
    latent: Matrix
    latent_rope: LatentRope
    query_latent: QueryLatent
    queries: Matrix
    query_rope: LatentRope
    params: AttentionParams
    output_rope: LatentRope  # the values were turned too, so their sum is turned back
    group_outputs: Matrix
    output: Matrix
    writer: EntryWriter | None = None
    selector: EntrySelector | None = None

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        prefix: str,
        config: CompressedConfig,
        rotation: Tensor,
        ratio: int,
        *,
        sparse: bool,
    ) -> "CompressedAttention":
        """With a `ratio` of 0 it has only the window. A `sparse` one sees the indexer's best entries."""
        dim, rank, window = build.config.head_width, config.q_lora_rank, config.sliding_window
        build.require(dim <= MAX_HEAD_DIM, f"head_dim {dim}; it must be at most {MAX_HEAD_DIM}")
        groups = build.ranks.heads("o_groups", config.o_groups)
        group_heads, group_outputs = (
            config.num_attention_heads // config.o_groups,
            groups * config.o_lora_rank,
        )
        by_group = build.weight(f"{prefix}.o_a_proj", group_outputs, group_heads * dim)
        down = build.linear(prefix, {"q_a_proj": rank}, build.hidden)
        layer = cls(
            window=EntryCache.add(build, dim, window=window),
            latent=build.linear(prefix, {"kv_proj": dim}, build.hidden),
            latent_rope=LatentRope(rotation, build.norm(f"{prefix}.kv_norm", dim), build.eps),
            query_latent=QueryLatent(down, build.norm(f"{prefix}.q_a_norm", rank), build.eps),
            queries=build.linear(prefix, {"q_b_proj": groups * group_heads * dim}, rank),
            query_rope=LatentRope(rotation, build.constant(dim, 1), build.eps),
            params=AttentionParams(
                window=window,
                sinks=build.floats(f"{prefix}.sinks", groups * group_heads),
                first=build.first_position,
            ),
            output_rope=LatentRope(rotation, backward=True),
            group_outputs=build.grouped(
                fused.stack([by_group[rows] for rows in torch.arange(len(by_group)).view(len(groups), -1)])
            ),
            output=build.linear(prefix, {"o_b_proj": build.hidden}, group_outputs),
        )
        if not ratio:
            return layer
        name = f"{prefix}.compressor"
        return replace(
            layer,
            writer=EntryWriter.load(build, name, rotation, dim, ratio, overlaps=sparse),
            selector=EntrySelector.load(build, f"{name}.indexer", config, rotation, ratio)
            if sparse
            else None,
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        latents, dim, batch = self.window.entries(context), self.window.dim, context.batch
        ops.store_entries(ops.linear(x, self.latent), self.latent_rope, latents)
        compressed = self.writer(ops, x, context) if self.writer else None
        source = self.query_latent(ops, x)
        selection = self.selector(ops, x, source, context) if self.selector else None
        queries = ops.turn_heads(ops.linear(source, self.queries), self.query_rope, dim, batch)
        heads = ops.latent_attention(queries, latents, dim, self.params, compressed, selection)
        groups = ops.linear(ops.turn_heads(heads, self.output_rope, dim, batch), self.group_outputs)
        return context.all_reduce(ops, ops.linear(groups, self.output))
