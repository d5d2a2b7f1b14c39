"""Each op, written to be read."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels import kv_int8
from kvrelay_kernels.fused import unpacked
from kvrelay_kernels.interface import Batch, Entries, Routes, RouteStore, Selection
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.lane import Lane, LaneTap, RowFormat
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

_ROW_DTYPES = {
    RowFormat.FLOAT32: torch.float32,
    RowFormat.FLOAT16: torch.float16,
    RowFormat.BFLOAT16: torch.bfloat16,
    RowFormat.FP8: torch.float8_e4m3fn,
}
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class ReferenceOps:
    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._rows = slice(num_rows)

    def embed(self, table: Matrix, token_ids: Tensor, first: int | None = None) -> Tensor:
        weights = unpacked(table.parts[0].data)
        if first is None:
            return weights[token_ids[self._rows]]
        own = token_ids[self._rows] - first
        return weights[own % table.outputs].where(((own >= 0) & (own < table.outputs))[:, None], 0)

    def collective(self, x: Tensor, call: Callable[[Tensor], None]) -> None:
        call(x[self._rows])

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.num_groups == 1:
            return _activate(_product(x[self._rows], matrix), matrix)
        shares = enumerate(x[self._rows].chunk(matrix.num_groups, dim=1))
        return torch.cat([_activate(_product(own, matrix, group), matrix) for group, own in shares], dim=1)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        token_ids: Tensor | None = None,
        store: RouteStore | None = None,
    ) -> Routes:
        chances = _SCORES[routing.score](logits[self._rows])
        scores = chances if routing.bias is None else chances + routing.bias
        groups = scores.view(len(scores), routing.num_groups, -1)
        ranked = groups.sort(descending=True).values[..., :2].sum(2).argsort(descending=True, stable=True)
        ruled_out = (ranked.argsort() >= routing.top_groups)[..., None]
        scores = groups.masked_fill(ruled_out, -torch.inf).flatten(1)
        chosen = scores.argsort(descending=True, stable=True)[:, : routing.top_k]
        if routing.table is not None:
            assert token_ids is not None
            chosen = routing.table[token_ids[self._rows]].long()
        if store:
            slots = store.batch.slots[self._rows]
            store.pool[slots[slots >= 0]] = chosen[slots >= 0].to(store.pool.dtype)
        weights = chances.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Routes(chosen.int(), weights if routing.scales is None else weights * routing.scales[chosen])

    def experts(self, x: Tensor, routes: Routes, experts: Experts) -> Tensor:
        out = torch.zeros_like(x[self._rows])
        for expert in set(routes.chosen.flatten().tolist()):
            rows, ranks = torch.where(routes.chosen == expert)
            part = x[rows]
            for matrix in (experts.gate_up, experts.down):
                part = _activate(_product(part, matrix, expert), matrix)
            out.index_add_(0, rows, routes.weights[rows, ranks, None] * part)
        return out

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, num_streams: int = 1
    ) -> Tensor:
        if update is not None:
            self.add(residual, update)
        streams = self._split(residual, len(weight) // num_streams)
        return functional.rms_norm(streams, streams.shape[2:], eps=eps).flatten(1) * weight

    def add(self, total: Tensor, x: Tensor) -> None:
        total[self._rows] += x[self._rows]

    def multiply(self, product: Tensor, x: Tensor) -> None:
        product[self._rows] *= x[self._rows]

    def scale(self, x: Tensor, factor: float) -> None:
        x[self._rows] *= factor

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return functional.silu(scale * x[self._rows])

    def repeat(self, x: Tensor, num_streams: int) -> Tensor:
        return x[self._rows].repeat(1, num_streams)

    def gate(self, x: Tensor, logits: Tensor, num_streams: int = 1) -> Tensor:
        return self._split(x * logits.sigmoid(), x.shape[1] // num_streams).mean(1)

    def inject(self, streams: Tensor, update: Tensor, logits: Tensor, scale: float, gain: float) -> None:
        self.add(streams, (gain * (scale * logits).sigmoid()[:, :, None] * update[:, None]).flatten(1))

    def match_gate(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        match: Tensor = (
            self._split(keys * queries, value.shape[1]).sum(2, keepdim=True) / value.shape[1] ** 0.5
        )
        root = match.sign() * match.abs().clamp(min=1e-6).sqrt()
        return (root.sigmoid() * value[self._rows, None]).flatten(1)

    def join_heads(self, fronts: Tensor, backs: Tensor, num_heads: int) -> Tensor:
        parts = [self._split(x, x.shape[1] // num_heads) for x in (fronts, backs)]
        return torch.cat(parts, dim=2).flatten(1)

    def read_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing) -> Tensor:
        shares = logits[self._rows, : mixing.num_streams, None].sigmoid() + mixing.eps
        return (shares * self._split(streams, streams.shape[1] // mixing.num_streams)).sum(1)

    def mix_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing, update: Tensor) -> None:
        count, eps = mixing.num_streams, mixing.eps
        _, write, pairs = logits[self._rows].tensor_split([count, 2 * count], dim=1)
        mix = pairs.reshape(-1, count, count).softmax(2) + eps
        for dim in [1] + [2, 1] * (mixing.rounds - 1):
            mix = mix / (mix.sum(dim, keepdim=True) + eps)
        added = 2 * write.sigmoid()[:, :, None] * update[self._rows, None]
        streams[self._rows] = (added + mix.mT @ self._split(streams, update.shape[1])).flatten(1)

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        heads, num_kv_heads = self._split(qkv, pool.shape.head_dim), pool.shape.num_heads
        queries, keys, values = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
        positions, slots = batch.positions[self._rows], batch.slots[self._rows]
        if rope.value_norm is not None:
            values = functional.rms_norm(values, rope.value_norm.shape, rope.value_norm, rope.eps)
        keys = _rotate(keys, rope.key_norm, rope, positions)
        if pool.shape.quantized:
            keys, values = kv_int8.encode(kv_int8.transform_keys(keys)), kv_int8.encode(values)
        entries = torch.stack([keys, values], dim=1).to(pool.storage.dtype)
        pool.storage[layer, slots[slots >= 0]] = entries[slots >= 0]
        return self.rotate_queries(queries.flatten(1), rope, pool.shape, batch)

    def rotate_queries(self, queries: Tensor, rope: Rope, shape: KVShape, batch: Batch) -> Tensor:
        positions = batch.positions[self._rows]
        heads = _rotate(self._split(queries, shape.head_dim), rope.query_norm, rope, positions)
        turned = (kv_int8.transform_queries(heads) if shape.quantized else heads).flatten(1)
        return turned if rope.query_gains is None else turned * rope.query_gains[positions, None]

    def select_keys(
        self,
        queries: Tensor,
        keys: Tensor,
        indexer: Indexer,
        index_keys: Tensor,
        states: Tensor,
        batch: Batch,
    ) -> Selection:
        """The groups are a [rows, groups] mask."""
        rope, size, dim = indexer.rope, indexer.group_size, keys.shape[1]
        positions, slots = batch.positions[self._rows], batch.slots[self._rows]
        spread, counts = indexer.key_slots, positions + 1 - indexer.first
        group_keys = index_keys.view(len(index_keys) // spread, -1)[:, :dim]
        stores = (counts % size == 0) & (counts > 0) & (slots >= 0)
        means = _windows(keys, size - 1, states, batch)[stores].mean(1, keepdim=True)
        rotated = _rotate(means, rope.key_norm, rope, positions[stores] + 1 - size)
        group_keys[slots[stores] // spread] = rotated[:, 0].to(group_keys.dtype)

        heads = _rotate(self._split(queries, dim), rope.query_norm, rope, positions)
        chosen = torch.zeros(self._num_rows, int(positions.max()) // size + 1, dtype=torch.bool)
        for sequence, rows in _sequences(batch):
            for row in rows:
                num_whole = int(counts[row]) // size
                ends = indexer.first + torch.arange(num_whole) * size + size - 1
                seen = group_keys[_slots(batch, sequence, ends) // spread].float()
                scores = (heads[row] @ seen.T).relu().sum(0)
                chosen[row, scores.argsort(descending=True, stable=True)[: indexer.num_groups]] = True
                chosen[row, num_whole:] = True
        return Selection(chosen, size)

    def attention(
        self,
        queries: Tensor,
        pool: KVPool,
        layer: int,
        batch: Batch,
        params: AttentionParams,
        selection: Selection | None = None,
    ) -> Tensor:
        outputs, dim, window = [], pool.shape.head_dim, params.window or 2**30
        for sequence, rows in _sequences(batch):
            own = slice(rows.start, rows.stop)
            positions = batch.positions[own, None]
            seen = torch.arange(max(0, int(positions[0]) + 1 - window), int(positions[-1]) + 1)
            visible = (seen <= positions) & (seen > positions - window)
            visible &= seen >= positions.clamp(max=params.first)
            if selection:
                visible &= selection.groups[own, (seen - params.first).clamp(min=0) // selection.group_size]
            heads = self._split(queries, dim)[own].transpose(0, 1)
            stored = pool.storage[layer, _slots(batch, sequence, seen)].permute(1, 2, 0, 3)
            entries = kv_int8.decode(stored) if pool.shape.quantized else stored.float()
            keys, values = entries.repeat_interleave(len(heads) // pool.shape.num_heads, 1)
            scores = (heads @ keys.mT * (params.scale or dim**-0.5)).masked_fill(~visible, -torch.inf)
            sinks = torch.full([len(heads)], -torch.inf) if params.sinks is None else params.sinks
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], dim=2)
            outputs.append((scores.softmax(2)[..., :-1] @ values).transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def turn_heads(self, x: Tensor, rope: LatentRope, dim: int, batch: Batch) -> Tensor:
        return _turn(self._split(x, dim), rope, batch.positions[self._rows]).flatten(1)

    def store_entries(self, x: Tensor, rope: LatentRope, entries: Entries) -> None:
        seen, slots, ratio = (
            entries.batch.positions[self._rows] + 1,
            entries.batch.slots[self._rows],
            entries.ratio,
        )
        stores = (seen % ratio == 0) & (slots >= 0)
        turned = _turn(self._split(x, entries.dim)[stores], rope, seen[stores] - ratio)
        _by_entry(entries)[slots[stores] // ratio] = turned[:, 0].to(entries.pool.dtype)

    def compress(self, x: Tensor, compressor: Compressor, states: Tensor, batch: Batch) -> Tensor:
        ratio, dim = len(compressor.bias), compressor.dim
        values, scores = self._split(x, dim).chunk(2, dim=1)
        out, empty = torch.zeros(self._num_rows, dim), torch.tensor([[[-1e30], [0], [0]]]).expand(1, 3, dim)
        for sequence, rows in _sequences(batch):
            state = _first_state(states, batch, sequence).reshape(-1, 3, dim)
            state = state if batch.positions[rows.start] else empty.expand_as(state)
            for row in rows:
                place, (peak, total, sums) = int(batch.positions[row]) % ratio, state.unbind(1)
                score = scores[row] + compressor.bias[place].view(-1, dim)
                highest = peak.maximum(score)
                decay, weight = (peak - highest).exp(), (score - highest).exp()
                total, sums = total * decay + weight, sums * decay + weight * values[row]
                state = torch.stack([highest, total, sums], dim=1)
                if place + 1 == ratio:
                    out[row], state = sums[-1] / total[-1], torch.cat([empty, state[:-1]])
                _save_state(states, batch, row, state)
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor, rope: LatentRope, keys: Entries, count: int
    ) -> Selection:
        """The groups are a [rows, entries] mask."""
        positions = keys.batch.positions[self._rows]
        heads, seen = _turn(self._split(queries, keys.dim), rope, positions), (positions + 1) // keys.ratio
        chosen = torch.zeros(self._num_rows, int(seen.max()), dtype=torch.bool)
        for sequence, rows in _sequences(keys.batch):
            for row in rows:
                scores = weights[row] @ (heads[row] @ _read(keys, sequence, 0, int(seen[row])).T).relu()
                chosen[row, scores.argsort(descending=True, stable=True)[:count]] = True
        return Selection(chosen, keys.ratio)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Entries,
        value_dim: int,
        params: AttentionParams,
        compressed: Entries | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        heads, outputs = self._split(queries, latents.dim), []
        sinks = torch.full([heads.shape[1]], -torch.inf) if params.sinks is None else params.sinks
        for sequence, rows in _sequences(latents.batch):
            for row in rows:
                seen = int(latents.batch.positions[row]) + 1
                first = max(min(params.first, seen - 1), seen - (params.window or seen))
                keys = _read(latents, sequence, first, seen)
                if compressed:
                    more = _read(compressed, sequence, 0, seen // compressed.ratio)
                    keys = torch.cat([keys, more[selection.groups[row, : len(more)]] if selection else more])
                scores = heads[row] @ keys.T * (params.scale or latents.dim**-0.5)
                weights = torch.cat([scores, sinks[:, None]], dim=1).softmax(1)[:, :-1]
                outputs.append((weights @ keys[:, :value_dim]).flatten())
        return torch.stack(outputs)

    def conv(self, x: Tensor, weight: Tensor, dilation: int, states: Tensor, batch: Batch) -> Tensor:
        windows = _windows(x, (len(weight) - 1) * dilation, states, batch)
        return functional.silu((windows[:, ::dilation] * weight).sum(1))

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        def unit(x: Tensor) -> Tensor:
            heads = self._split(x, rule.key_dim).repeat_interleave(rule.num_heads // rule.num_key_heads, 1)
            return heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()

        keys_width = rule.num_key_heads * rule.key_dim
        queries, keys = (
            unit(qkv[:, :keys_width]) / rule.key_dim**0.5,
            unit(qkv[:, keys_width : 2 * keys_width]),
        )
        values = self._split(qkv[:, 2 * keys_width :], rule.value_dim)
        write, forget = rates[self._rows].chunk(2, dim=1)
        decay = (-rule.forget_scale * functional.softplus(forget + rule.forget_bias)).exp()
        out = torch.empty_like(values)
        for sequence, rows in _sequences(batch):
            state = _first_state(states, batch, sequence).reshape(rule.num_heads, rule.key_dim, -1)
            for row in rows:
                state = state * decay[row, :, None, None]
                error = values[row] - torch.einsum("hk,hkv->hv", keys[row], state)
                state = state + torch.einsum("h,hk,hv->hkv", write[row].sigmoid(), keys[row], error)
                out[row] = torch.einsum("hk,hkv->hv", queries[row], state)
                _save_state(states, batch, row, state)
        gate = gates[self._rows].sigmoid() if rule.sigmoid_gate else functional.silu(gates[self._rows])
        return functional.rms_norm(out, rule.norm.shape, rule.norm, rule.eps).flatten(1) * gate

    def request_ngrams(self, lane: Lane, batch: Batch) -> None:
        count = int(batch.sizes[0])
        starts, context = batch.query_starts[: count + 1], batch.ngram_context[: count * lane.context_length]
        lane.submit(batch.token_ids[self._rows].numpy(), starts.numpy(), context.numpy())

    def ngram_rows(self, lane: Lane | LaneTap, table: int) -> Tensor:
        lane.wait(lane.rank)
        own, raw = lane.tables[table], lane.result(lane.rank, table)[self._rows].copy()
        if own.format is RowFormat.IQ4_NL:
            import gguf  # slow to import

            return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType.IQ4_NL)).flatten(1)
        return own.scale * torch.from_numpy(raw).view(_ROW_DTYPES[own.format]).float().flatten(1)

    def _split(self, x: Tensor, width: int) -> Tensor:
        """[rows, heads or streams, width]"""
        return x[self._rows].reshape(self._num_rows, -1, width)


def _product(x: Tensor, matrix: Matrix, which: int | slice = slice(None)) -> Tensor:
    """`which` picks a matrix of a stack."""
    products = []
    for part in matrix.parts:
        inputs = x
        if part.format and part.rounds_inputs:
            order = torch.arange(matrix.inputs) if part.order is None else part.order[which]
            inputs = _rounded(x[:, order], part.format.input_group)[:, order.argsort()]
        bias = None if part.bias is None else part.bias[which]
        products.append(functional.linear(inputs, unpacked(part.data[which]), bias))
    return torch.cat(products, 1)


def _rounded(x: Tensor, group_size: int) -> Tensor:
    groups = functional.pad(x, (0, -x.shape[1] % group_size)).view(len(x), -1, group_size)
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((groups * (torch.tensor(127.0) / peaks)).round() * (peaks / 127)).flatten(1)[:, : x.shape[1]]


def _activate(out: Tensor, matrix: Matrix) -> Tensor:
    x, up = out.chunk(2, dim=-1) if matrix.gated else (out, out)
    limit = matrix.activation.limit
    match matrix.activation.function:
        case "silu":
            x = functional.silu(x)
        case "gelu":
            x = functional.gelu(x, approximate="tanh")
        case "clamped_silu":
            x, up = x.clamp(max=limit), up.clamp(-limit, limit) + matrix.activation.up_offset
            x = x * (matrix.activation.slope * x).sigmoid()
        case "soft_cap":
            x = limit * (x / limit).tanh()
    return x * up if matrix.gated else x


def _rotate(heads: Tensor, norm: Tensor | None, rope: Rope, positions: Tensor) -> Tensor:
    if norm is not None:
        heads = functional.rms_norm(heads, norm.shape, norm, rope.eps)
    cos, sin = rope.rotation[positions, :, None].unbind(1)
    a, b, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _turn(heads: Tensor, rope: LatentRope, positions: Tensor) -> Tensor:
    out = heads.clone()
    if (norm := rope.norm) is not None:
        out[..., : len(norm)] = functional.rms_norm(heads[..., : len(norm)], norm.shape, norm, rope.eps)
    cos, sin = rope.rotation[positions, :, None].unbind(1)
    sin, tail = -sin if rope.backward else sin, out[..., -2 * cos.shape[-1] :]
    a, b = (tail[..., 0::2], tail[..., 1::2]) if rope.interleaved else tail.chunk(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return out


def _by_entry(entries: Entries) -> Tensor:
    return entries.pool.view(len(entries.pool) // entries.ratio, -1)[:, : entries.dim]


def _read(entries: Entries, sequence: int, start: int, end: int) -> Tensor:
    slots = _slots(entries.batch, sequence, torch.arange(start, end) * entries.ratio)
    return _by_entry(entries)[slots // entries.ratio].float()


def _sequences(batch: Batch) -> Iterator[tuple[int, range]]:
    for sequence in range(int(batch.sizes[0])):
        yield sequence, range(*batch.query_starts[sequence : sequence + 2].tolist())


def _slots(batch: Batch, sequence: int, positions: Tensor) -> Tensor:
    pages = batch.block_table[sequence * int(batch.sizes[1]) + positions // batch.page_size]
    return pages * batch.page_size + positions % batch.page_size


def _first_state(states: Tensor, batch: Batch, sequence: int) -> Tensor:
    state = states[int(batch.state_sources[sequence])]
    return state if batch.positions[batch.query_starts[sequence]] else torch.zeros_like(state)


def _save_state(states: Tensor, batch: Batch, row: int, state: Tensor) -> None:
    if (target := int(batch.state_targets[row])) >= 0:
        states[target] = state.flatten()


def _windows(x: Tensor, reach: int, states: Tensor, batch: Batch) -> Tensor:
    """[rows, reach + 1, width]: each row after the `reach` before it, which a state keeps."""
    windows = []
    for sequence, rows in _sequences(batch):
        history = _first_state(states, batch, sequence).reshape(reach, x.shape[1])
        for row in rows:
            windows.append(torch.cat([history, x[row, None]]))
            history = windows[-1][1:]
            _save_state(states, batch, row, history)
    return torch.stack(windows)
