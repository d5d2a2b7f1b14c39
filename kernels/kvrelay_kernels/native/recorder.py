"""Records a model's ops once, so that C++ can replay a whole forward without the GIL."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay_kernels.interface import Batch, Entries, Ops, Routes, RouteStore, Selection
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.lane import Lane, LaneTap
from kvrelay_kernels.memory import lazy_zeros
from kvrelay_kernels.native import _core
from kvrelay_kernels.native._core import Pointwise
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


class Recorder:
    """Ops that append to a program, and own every buffer whose address it holds."""

    def __init__(self, runtime: _core.Runtime, max_rows: int) -> None:
        self.program = _core.Program(runtime, max_rows)
        self.max_rows = max_rows
        self._activations: dict[int, Tensor] = {}  # by address
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by width
        self._inputs: list[object] = []

    def embed(self, table: Matrix, token_ids: Tensor, first: int | None = None) -> Tensor:
        out = self._output(table.inputs, table, token_ids)
        self.program.embed(table, token_ids, first, out)
        return out

    def collective(self, x: Tensor, call: Callable[[Tensor], None]) -> None:
        buffer = self._activations[x.data_ptr()]  # holding `x` would keep it from being lent again
        self.program.call(lambda num_rows: call(buffer[:num_rows]))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._output(matrix.num_groups * matrix.outputs, x, matrix)
        self.program.linear(x, matrix, out)
        return out

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        token_ids: Tensor | None = None,
        store: RouteStore | None = None,
    ) -> Routes:
        chosen, weights = (self._output(routing.top_k, logits, routing, token_ids) for _ in range(2))
        routes = Routes(chosen.view(torch.int32), weights)
        self.program.route(logits, routing, token_ids, routes.chosen, routes.weights)
        if store:
            self._keep(store)
            self.program.store_routes(routes.chosen, store.pool, store.batch)
        return routes

    def experts(self, x: Tensor, routes: Routes, experts: Experts) -> Tensor:
        top_k = routes.chosen.shape[1]
        hidden, parts = (self._output(top_k * each.outputs) for each in (experts.gate_up, experts.down))
        out = self._output(x.shape[1], x, routes.chosen, routes.weights, experts)
        self.program.experts(x, routes.chosen, routes.weights, experts, hidden, parts, out)
        return out

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, num_streams: int = 1
    ) -> Tensor:
        out = self._output(len(weight), residual, update, weight)
        self.program.add_rms_norm(residual, update, weight, eps, num_streams, out)
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        self._keep(total, x)
        self.program.pointwise(Pointwise.ADD, [x], total)

    def multiply(self, product: Tensor, x: Tensor) -> None:
        self._keep(product, x)
        self.program.pointwise(Pointwise.MULTIPLY, [x], product)

    def scale(self, x: Tensor, factor: float) -> None:
        self._keep(x)
        self.program.pointwise(Pointwise.SCALE, [x], x, factor)

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return self._pointwise(Pointwise.SILU, [x], x.shape[1], scale)

    def repeat(self, x: Tensor, num_streams: int) -> Tensor:
        return self._pointwise(Pointwise.REPEAT, [x], x.shape[1] * num_streams)

    def gate(self, x: Tensor, logits: Tensor, num_streams: int = 1) -> Tensor:
        return self._pointwise(Pointwise.GATE, [x, logits], x.shape[1] // num_streams)

    def inject(self, streams: Tensor, update: Tensor, logits: Tensor, scale: float, gain: float) -> None:
        self._keep(streams, update, logits)
        self.program.pointwise(Pointwise.INJECT, [update, logits], streams, scale, gain)

    def match_gate(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        return self._pointwise(Pointwise.MATCH_GATE, [keys, queries, value], keys.shape[1])

    def join_heads(self, fronts: Tensor, backs: Tensor, num_heads: int) -> Tensor:
        out = self._output(fronts.shape[1] + backs.shape[1], fronts, backs)
        self.program.pointwise(Pointwise.JOIN_HEADS, [fronts, backs], out, num_heads=num_heads)
        return out

    def read_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing) -> Tensor:
        out = self._output(streams.shape[1] // mixing.num_streams, streams, logits)
        self.program.read_streams(streams, logits, mixing, out)
        return out

    def mix_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing, update: Tensor) -> None:
        self._keep(streams, logits, update)
        self.program.mix_streams(streams, logits, mixing, update)

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        head_dim = pool.shape.head_dim
        out = self._output(qkv.shape[1] - 2 * pool.shape.num_heads * head_dim, qkv, rope, pool, batch)
        self.program.rope_store(qkv, rope, pool.storage[layer], head_dim, batch, out)
        return out

    def rotate_queries(self, queries: Tensor, rope: Rope, shape: KVShape, batch: Batch) -> Tensor:
        out = self._output(queries.shape[1], queries, rope, batch)
        self.program.rotate_queries(queries, rope, shape.head_dim, shape.quantized, batch, out)
        return out

    def select_keys(
        self,
        queries: Tensor,
        keys: Tensor,
        indexer: Indexer,
        index_keys: Tensor,
        states: Tensor,
        batch: Batch,
    ) -> Selection:
        out = self._output(indexer.num_groups, queries, keys, indexer, index_keys, states, batch)
        groups = out.view(torch.int32)
        self.program.select_keys(queries, keys, indexer, index_keys, states, batch, groups)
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
        groups, size = (selection.groups, selection.group_size) if selection else (None, 0)
        out = self._output(queries.shape[1], queries, pool, batch, params, groups)
        self.program.attention(
            queries, pool.storage[layer], pool.shape.head_dim, batch, groups, size, params, out
        )
        return out

    def turn_heads(self, x: Tensor, rope: LatentRope, dim: int, batch: Batch) -> Tensor:
        out = self._output(x.shape[1], x, rope, batch)
        self.program.turn_heads(x, rope, dim, batch.positions, out)
        return out

    def store_entries(self, x: Tensor, rope: LatentRope, entries: Entries) -> None:
        self._keep(x, rope, entries)
        self.program.store_entries(x, rope, entries)

    def compress(self, x: Tensor, compressor: Compressor, states: Tensor, batch: Batch) -> Tensor:
        out = self._output(compressor.dim, x, compressor, states, batch)
        self.program.compress(x, compressor, states, batch, out)
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor, rope: LatentRope, keys: Entries, count: int
    ) -> Selection:
        turned = self.turn_heads(queries, rope, keys.dim, keys.batch)
        groups = self._output(count, weights, keys).view(torch.int32)
        self.program.select_entries(turned, weights, keys, groups)
        return Selection(groups, keys.ratio)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Entries,
        value_dim: int,
        params: AttentionParams,
        compressed: Entries | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        groups, width = selection.groups if selection else None, queries.shape[1] // latents.dim * value_dim
        out = self._output(width, queries, latents, params, compressed, groups)
        self.program.latent_attention(queries, latents, value_dim, params, compressed, groups, out)
        return out

    def conv(self, x: Tensor, weight: Tensor, dilation: int, states: Tensor, batch: Batch) -> Tensor:
        out = self._output(x.shape[1], x, weight, states, batch)
        self.program.conv(x, weight, dilation, states, batch, out)
        return out

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        out = self._output(gates.shape[1], qkv, rates, gates, rule, states, batch)
        self.program.delta_rule(qkv, rates, gates, rule, states, batch, out)
        return out

    def request_ngrams(self, lane: Lane, batch: Batch) -> None:
        self._keep(batch)
        self.program.request_ngrams(lane, batch)

    def ngram_rows(self, lane: Lane | LaneTap, table: int) -> Tensor:
        own = lane.tables[table]
        out = self._output(len(own.head_sizes) * own.row_values)
        if isinstance(lane, Lane):
            self.program.await_ngrams(lane)
        else:
            self.program.call(lambda _: lane.wait(lane.rank))
        self.program.dequantize(lane.result(lane.rank, table), own, out)
        return out

    def _pointwise(self, op: Pointwise, inputs: list[Tensor], width: int, scale: float = 1.0) -> Tensor:
        out = self._output(width, *inputs)
        self.program.pointwise(op, inputs, out, scale)
        return out

    def _keep(self, *inputs: object) -> None:
        self._inputs += [
            item for item in inputs if not (isinstance(item, Tensor) and item.data_ptr() in self._activations)
        ]

    def _output(self, width: int, *inputs: object) -> Tensor:
        """Keep an op's inputs alive, and lend it a buffer for its result.

        The buffer is lent again once the model has dropped the tensor and every view of it. All layers
        then work in the same few buffers, which stay in the CPU's cache.
        """
        self._keep(*inputs)
        spare = self._spare[width]
        buffer = spare.pop() if spare else lazy_zeros((self.max_rows, width), torch.float32, huge_pages=True)
        self._activations[buffer.data_ptr()] = buffer
        loan = buffer.numpy()
        weakref.finalize(loan, spare.append, buffer)
        return torch.from_numpy(loan)


class Recording:
    """A recorded forward. It is recorded again whenever a batch outgrows its buffers."""

    def __init__(self, runtime: _core.Runtime, forward: Callable[[Ops], Tensor], max_rows: int) -> None:
        self._runtime = runtime
        self._forward = forward
        self._max_rows = max_rows
        self._record(1)

    def __call__(self, num_rows: int, *, stores_only: bool = False) -> Tensor:
        if num_rows > self._recorder.max_rows:
            self._record(min(2 * num_rows, self._max_rows))
        self._recorder.program.run(num_rows, stores_only)
        return self._result[:num_rows]

    def _record(self, max_rows: int) -> None:
        self._recorder = Recorder(self._runtime, max_rows)
        self._result = self._forward(self._recorder)
