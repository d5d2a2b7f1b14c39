"""Each op, as launches that never wait for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay_kernels.interface import Batch, Entries, Routes, RouteStore, Selection
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.lane import Lane, LaneTap
from kvrelay_kernels.triton import rowwise
from kvrelay_kernels.triton.activation import apply_activation
from kvrelay_kernels.triton.attention import attention
from kvrelay_kernels.triton.compressor import compress
from kvrelay_kernels.triton.delta_rule import delta_rule
from kvrelay_kernels.triton.experts import grouped_linear, mix_experts
from kvrelay_kernels.triton.indexer import best_entries, select_groups
from kvrelay_kernels.triton.lane_port import LanePort
from kvrelay_kernels.triton.latent_attention import latent_attention
from kvrelay_kernels.triton.latent_rope import store_entries, turn_heads
from kvrelay_kernels.triton.launch import Extent
from kvrelay_kernels.triton.linear import products
from kvrelay_kernels.triton.packed import unpack_rows
from kvrelay_kernels.triton.rope import rope_store
from kvrelay_kernels.triton.routing import route
from kvrelay_kernels.triton.streams import mix_streams, read_streams
from kvrelay_kernels.triton.window import conv
from kvrelay_kernels.weights import (
    AttentionParams,
    Compressor,
    DeltaRule,
    Experts,
    Indexer,
    LatentRope,
    Matrix,
    Rope,
    Routing,
    StreamMixing,
)


class TritonOps:
    """Residual streams are float32. What enters or leaves a product has the model's dtype."""

    def __init__(self, dtype: torch.dtype, extent: Extent, port: LanePort | None = None) -> None:
        self._dtype = dtype
        self._extent = extent
        self._port = port

    def embed(self, table: Matrix, token_ids: Tensor, first: int | None = None) -> Tensor:
        (part,), out = table.parts, self._new(table.inputs, torch.float32)
        if isinstance(part.data, Tensor):
            return rowwise.pick_rows(part.data, token_ids, out, first or 0)
        return unpack_rows(part, token_ids, out, first or 0)

    def collective(self, x: Tensor, call: Callable[[Tensor], None]) -> None:
        call(x)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.num_groups > 1:
            return grouped_linear(x.to(self._dtype), matrix, self._extent)
        return apply_activation(products(x, matrix, self._dtype, self._extent.tile_rows), matrix)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        token_ids: Tensor | None = None,
        store: RouteStore | None = None,
    ) -> Routes:
        return route(logits, routing, token_ids, store)

    def experts(self, x: Tensor, routes: Routes, experts: Experts) -> Tensor:
        return mix_experts(x, routes, experts, self._extent)

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, num_streams: int = 1
    ) -> Tensor:
        return rowwise.add_rms_norm(residual, update, weight, eps, num_streams, self._dtype)

    def add(self, total: Tensor, x: Tensor) -> None:
        rowwise.pointwise("ADD", x, total)

    def multiply(self, product: Tensor, x: Tensor) -> None:
        rowwise.pointwise("MULTIPLY", x, product)

    def scale(self, x: Tensor, factor: float) -> None:
        rowwise.pointwise("SCALE", x, x, scale=factor)

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return rowwise.pointwise("SILU", x, torch.empty_like(x), scale=scale)

    def repeat(self, x: Tensor, num_streams: int) -> Tensor:
        return rowwise.pointwise("REPEAT", x, self._new(x.shape[1] * num_streams, x.dtype))

    def gate(self, x: Tensor, logits: Tensor, num_streams: int = 1) -> Tensor:
        return rowwise.pointwise("GATE", x, self._new(x.shape[1] // num_streams), logits)

    def inject(self, streams: Tensor, update: Tensor, logits: Tensor, scale: float, gain: float) -> None:
        rowwise.pointwise("INJECT", update, streams, logits, scale, gain)

    def match_gate(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        return rowwise.match_gate(keys, queries, value)

    def join_heads(self, fronts: Tensor, backs: Tensor, num_heads: int) -> Tensor:
        parts = [x.view(len(x), num_heads, -1) for x in (fronts, backs)]
        return torch.cat(parts, dim=2).flatten(1)

    def read_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing) -> Tensor:
        return read_streams(streams, logits, mixing)

    def mix_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing, update: Tensor) -> None:
        mix_streams(streams, logits, mixing, update)

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        shape, (stored, scales) = pool.shape, pool.layer(layer)
        return rope_store(qkv, rope, shape.head_dim, stored, batch, scales, quantized=shape.quantized)

    def rotate_queries(self, queries: Tensor, rope: Rope, shape: KVShape, batch: Batch) -> Tensor:
        return rope_store(queries, rope, shape.head_dim, None, batch, quantized=shape.quantized)

    def select_keys(
        self,
        queries: Tensor,
        keys: Tensor,
        indexer: Indexer,
        index_keys: Tensor,
        states: Tensor,
        batch: Batch,
    ) -> Selection:
        groups = select_groups(queries, keys, indexer, index_keys, states, batch, self._extent)
        return Selection(groups, indexer.group_size)

    def attention(
        self,
        queries: Tensor,
        pool: KVPool,
        layer: int,
        batch: Batch,
        params: AttentionParams,
        selection: Selection | None = None,
    ) -> Tensor:
        stored, scales = pool.layer(layer)
        return attention(queries, stored, batch, self._extent, params, selection, scales=scales)

    def turn_heads(self, x: Tensor, rope: LatentRope, dim: int, batch: Batch) -> Tensor:
        return turn_heads(x, rope, dim, batch)

    def store_entries(self, x: Tensor, rope: LatentRope, entries: Entries) -> None:
        store_entries(x, rope, entries)

    def compress(self, x: Tensor, compressor: Compressor, states: Tensor, batch: Batch) -> Tensor:
        return compress(x, compressor, states, batch, self._extent)

    def select_entries(
        self, queries: Tensor, weights: Tensor, rope: LatentRope, keys: Entries, count: int
    ) -> Selection:
        turned = turn_heads(queries, rope, keys.dim, keys.batch)
        return Selection(
            best_entries(turned, weights, keys, count, len(rope.rotation), self._extent), keys.ratio
        )

    def latent_attention(
        self,
        queries: Tensor,
        latents: Entries,
        value_dim: int,
        params: AttentionParams,
        compressed: Entries | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        queries = queries.to(self._dtype)
        return latent_attention(queries, latents, value_dim, params, compressed, selection, self._extent)

    def conv(self, x: Tensor, weight: Tensor, dilation: int, states: Tensor, batch: Batch) -> Tensor:
        return conv(x, weight, dilation, states, batch, self._extent)

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        return delta_rule(qkv, rates, gates, rule, states, batch, self._extent)

    def request_ngrams(self, lane: Lane, batch: Batch) -> None:
        assert self._port
        self._port.publish(batch, self._extent.num_rows)

    def ngram_rows(self, lane: Lane | LaneTap, table: int) -> Tensor:
        assert self._port
        own = lane.tables[table]
        return self._port.rows(table, self._new(len(own.head_sizes) * own.row_values))

    def _new(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._extent.row_sequences.new_empty(
            (self._extent.num_rows, width), dtype=dtype or self._dtype
        )
