"""Where a back end keeps each token's keys and values."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.kv_int8 import SCALE_BYTES


@dataclass(frozen=True)
class KVShape:
    """What one slot of a KV pool holds."""

    num_layers: int
    num_heads: int
    head_dim: int
    dtype: torch.dtype  # the model's
    index_width: int = 0  # in each layer: the slot's share of its group's key, for sparse attention
    quantized: bool = False  # keys and values are as in kv_int8.py. The index keys keep `dtype`

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of a pool's storage and rows. `dims` and `width` count its elements."""
        return torch.int8 if self.quantized else self.dtype

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return (self.num_layers, 2, self.num_heads, self.head_dim + SCALE_BYTES * self.quantized)

    @property
    def width(self) -> int:
        return self.slot_bytes // self.stored_dtype.itemsize

    @property
    def slot_bytes(self) -> int:
        index_bytes = self.num_layers * self.index_width * self.dtype.itemsize
        return math.prod(self.dims) * self.stored_dtype.itemsize + index_bytes


@dataclass(eq=False)
class KVPool(ABC):
    """A forward may run while other slots are read or written."""

    shape: KVShape
    storage: Tensor  # [layers, ...] in the back end's own layout
    index_keys: Tensor  # [layers, slots, index_width]
    scales: Tensor | None = None  # [layers, ...] if it is quantized, and they are not within `storage`

    @property
    def head_buffers(self) -> list[Tensor]:
        """All that it keeps for each head."""
        return [self.storage] if self.scales is None else [self.storage, self.scales]

    def layer(self, index: int) -> tuple[Tensor, Tensor | None]:
        """Its storage and its scales."""
        return self.storage[index], None if self.scales is None else self.scales[index]

    def pages(self, page_size: int) -> list[Tensor] | None:
        """`head_buffers` as [layers, heads, pages, one page], or None if a head's page is scattered."""
        return None

    @abstractmethod
    def read(self, slots: NDArray[np.int32]) -> Tensor:
        """Copy slots out as [slots, shape.width], which is the same for every back end."""

    @abstractmethod
    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        """The inverse of `read`."""


class HostPool(KVPool):
    def __init__(self, shape: KVShape, dims: tuple[int, ...], num_slots: int, device: Device) -> None:
        """`dims` are those of the storage."""
        index_dims = (shape.num_layers, num_slots, shape.index_width)
        super().__init__(shape, device.zeros(dims, shape.stored_dtype), device.zeros(index_dims, shape.dtype))

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        rows = self._read_kv(slots).flatten(1)
        if not self.shape.index_width:
            return rows
        index = self.index_keys.view(rows.dtype)[:, torch.tensor(slots)]
        return torch.cat([rows, index.transpose(0, 1).flatten(1)], dim=1)

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        shape = self.shape
        kv, index = rows.tensor_split([math.prod(shape.dims)], dim=1)
        self._write_kv(slots, kv.contiguous().view(-1, *shape.dims))
        if shape.index_width:
            by_layer = torch.unflatten(index, 1, (shape.num_layers, -1)).transpose(0, 1)
            self.index_keys.view(rows.dtype)[:, torch.tensor(slots)] = by_layer

    @abstractmethod
    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        """[slots, *shape.dims]"""

    @abstractmethod
    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None: ...
