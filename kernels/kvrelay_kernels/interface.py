"""The one op interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that made it."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True)
class Rope:
    """What happens to each query and key head before attention: an optional RMS norm, then a rotation."""

    rotation: Tensor  # [positions, 2, pairs] float32 cosines and sines
    query_norm: Tensor | None = None  # [head_dim] float32
    key_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Batch:
    """The int32 staging buffers that describe a forward. Every step rewrites them in place."""

    sizes: Tensor  # the number of sequences, and the width of the block table
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows] where each row's key and value go; -1 for nowhere
    query_starts: Tensor  # [sequences + 1] each sequence's first row
    block_table: Tensor  # [sequences * width] each sequence's page numbers, padded with 0
    page_size: int


@dataclass(frozen=True)
class KVShape:
    """What one slot of a KV pool holds."""

    num_layers: int
    num_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return (self.num_layers, 2, self.num_heads, self.head_dim)

    @property
    def slot_bytes(self) -> int:
        return self.num_layers * 2 * self.num_heads * self.head_dim * self.dtype.itemsize


class KVPool(ABC):
    """Keys and values for a number of slots. A forward may run while other slots are read or written."""

    def __init__(self, shape: KVShape, storage: Tensor) -> None:
        self.shape = shape
        self.storage = storage  # [layers, ...] in the back end's own layout

    @abstractmethod
    def read(self, slots: NDArray[np.int32]) -> Tensor:
        """Copy slots out as [slots, *shape.dims], which is the same for every back end."""

    @abstractmethod
    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        """The inverse of `read`."""


class Ops(Protocol):
    """The ops of a forward, on float32 [rows, width] activations.

    A back end may record the calls and run them later, so a model passes activations from op to op and
    never looks inside one.
    """

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ weight.T + bias, or silu(gate) * up for a gated matrix."""

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of the sum."""

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        """Apply `rope`, store keys and values in the batch's slots, and return the queries."""

    def attention(self, queries: Tensor, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        """Attend from each row to its sequence's stored tokens, up to its own position."""


class Compiled(Protocol):
    def __call__(self, num_rows: int, *, stores_only: bool = False) -> Tensor:
        """Run a forward on the first so many rows of the buffers that it reads.

        The result is valid until the next call. With `stores_only` it is not valid at all, and the back end
        may stop after its last write to the KV pool.
        """


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take in an [outputs, inputs] weight. A gated one is the gate's rows followed by the up rows."""

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool: ...

    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Compiled: ...

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> list[int]:
        """Choose a token from each row, or -1 where the logits give no distribution.

        A row of `settings` is temperature, top-k, top-p, min-p and a uniform draw from [0, 1). The filters
        apply in that order and keep ties. The draw picks from the running sum over token ids.
        """

    def score(
        self, logits: Tensor, token_ids: list[int], num_top: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Return [rows, 1 + num_top] ids and log-probabilities: the given token, then the likeliest."""
