"""The reference back end: each op in plain float32 torch, for other back ends to be tested against."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.interface import Batch, Compiled, KVPool, KVShape, Matrix, Ops, Rope
from kvrelay_kernels.memory import lazy_zeros


class ReferencePool(KVPool):
    """Storage is [layers, slots, 2, heads, head_dim]."""

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        return self.storage[:, torch.tensor(slots)].transpose(0, 1).contiguous()

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        self.storage[:, torch.tensor(slots)] = rows.transpose(0, 1)


class ReferenceOps:
    def __init__(self, num_rows: int) -> None:
        self._rows = slice(num_rows)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        return table.data[token_ids[self._rows]]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = functional.linear(x[self._rows], matrix.data, matrix.bias)
        if matrix.gated:
            gate, up = out.chunk(2, dim=-1)
            return functional.silu(gate) * up
        return out

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual[self._rows] += update[self._rows]
        return functional.rms_norm(residual[self._rows], weight.shape, weight, eps)

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        heads = qkv[self._rows].unflatten(1, (-1, pool.shape.head_dim))  # type: ignore[no-untyped-call]
        queries, keys, values = heads.tensor_split([-2 * pool.shape.num_heads, -pool.shape.num_heads], dim=1)
        cos, sin = rope.rotation[batch.positions[self._rows], :, None].unbind(1)
        pairs = cos.shape[-1]

        def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
            if norm is not None:
                x = functional.rms_norm(x, norm.shape, norm, rope.eps)
            a, b, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

        slots = batch.slots[self._rows]
        entries = torch.stack([rotate(keys, rope.key_norm), values], dim=1).to(pool.shape.dtype)
        pool.storage[layer, slots[slots >= 0]] = entries[slots >= 0]
        return rotate(queries, rope.query_norm).flatten(1)

    def attention(self, queries: Tensor, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        num_sequences, width = batch.sizes.tolist()
        starts = batch.query_starts[: num_sequences + 1].tolist()
        outputs = []
        for sequence in range(num_sequences):
            rows = slice(starts[sequence], starts[sequence + 1])
            positions = batch.positions[rows]
            seen = torch.arange(int(positions[-1]) + 1)
            pages = batch.block_table[sequence * width + seen // batch.page_size]
            stored = pool.storage[layer, pages * batch.page_size + seen % batch.page_size]
            keys, values = stored.float().permute(1, 2, 0, 3)
            heads = queries[rows].reshape(len(positions), -1, pool.shape.head_dim).transpose(0, 1)
            visible = seen <= positions[:, None]
            out = functional.scaled_dot_product_attention(heads, keys, values, visible, enable_gqa=True)
            outputs.append(out.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class ReferenceBackend:
    description = "reference kernels"

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        rows, inputs = weight.shape
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return Matrix(weight.to(torch.float32, copy=True), bias, inputs, rows // 2 if gated else rows, gated)

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool:
        return ReferencePool(shape, lazy_zeros((shape.num_layers, num_slots, *shape.dims[1:]), shape.dtype))

    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Compiled:
        return lambda num_rows, *, stores_only=False: forward(ReferenceOps(num_rows))

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> list[int]:
        return [_sample_row(row, *values) for row, values in zip(logits, settings.tolist(), strict=True)]

    def score(
        self, logits: Tensor, token_ids: list[int], num_top: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        top = logits.argsort(dim=1, descending=True, stable=True)[:, :num_top]
        ids = torch.cat([torch.tensor(token_ids)[:, None], top], dim=1)
        return ids.tolist(), logits.log_softmax(1).gather(1, ids).tolist()


def _sample_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    ranked, order = logits.sort(descending=True)
    if 0 < top_k < len(logits):
        weights[logits < ranked[int(top_k) - 1]] = 0
    if top_p < 1:
        mass = weights[order].cumsum(0)
        weights[logits < ranked[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < min_p] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, uniform * mass[-1], right=True))
