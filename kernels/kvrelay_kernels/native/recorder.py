"""Records a model's ops once, so that C++ can replay a whole forward without the GIL."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay_kernels.interface import Batch, KVPool, Matrix, Ops, Rope
from kvrelay_kernels.memory import lazy_zeros
from kvrelay_kernels.native import _core


class Recorder:
    """Ops that append to a program, and own every buffer whose address it holds."""

    def __init__(self, runtime: _core.Runtime, max_rows: int) -> None:
        self.program = _core.Program(runtime, max_rows)
        self.max_rows = max_rows
        self._activations: dict[int, Tensor] = {}  # by address
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by width
        self._inputs: list[object] = []

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        out = self._output(table.inputs, table, token_ids)
        self.program.embed(table.data, table.outputs, token_ids, out)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._output(matrix.outputs, x, matrix)
        self.program.linear(matrix.data, matrix.bias, matrix.gated, x, out)
        return out

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._output(len(weight), residual, update, weight)
        self.program.add_rms_norm(residual, update, weight, eps, out)
        return out

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        head_dim, tiles = pool.shape.head_dim, pool.storage[layer]
        out = self._output(qkv.shape[1] - 2 * pool.shape.num_heads * head_dim, qkv, rope, pool, batch)
        self.program.rope_store(
            qkv, rope.rotation, rope.query_norm, rope.key_norm, rope.eps, tiles, head_dim, batch, out
        )
        return out

    def attention(self, queries: Tensor, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        out = self._output(queries.shape[1], queries, pool, batch)
        self.program.attention(queries, pool.storage[layer], pool.shape.head_dim, batch, out)
        return out

    def _output(self, width: int, *inputs: object) -> Tensor:
        """Keep an op's inputs alive, and lend it a buffer for its result.

        The buffer is lent again once the model has dropped the tensor and every view of it. All layers
        then work in the same few buffers, which stay in the CPU's cache.
        """
        self._inputs += [
            item for item in inputs if not (isinstance(item, Tensor) and item.data_ptr() in self._activations)
        ]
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
