"""Where a back end keeps each token's keys and values."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device


@dataclass(frozen=True)
class KVShape:
    """What one slot of a KV pool holds."""

    num_layers: int
    num_heads: int
    head_dim: int
    dtype: torch.dtype
    index_width: int = 0  # in each layer: the slot's share of its group's key, for sparse attention

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return (self.num_layers, 2, self.num_heads, self.head_dim)

    @property
    def width(self) -> int:
        return math.prod(self.dims) + self.num_layers * self.index_width

    @property
    def slot_bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(eq=False)
class KVPool(ABC):
    """A forward may run while other slots are read or written."""

    shape: KVShape
    storage: Tensor  # [layers, ...] in the back end's own layout
    index_keys: Tensor  # [layers, slots, index_width]

    def pages(self, page_size: int) -> Tensor | None:
        """The storage as [layers, heads, pages, one page], or None if a head's page doesn't lie together."""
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
        super().__init__(shape, device.zeros(dims, shape.dtype), device.zeros(index_dims, shape.dtype))

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        rows = self._read_kv(slots).flatten(1)
        if not self.shape.index_width:
            return rows
        return torch.cat([rows, self.index_keys[:, torch.tensor(slots)].transpose(0, 1).flatten(1)], dim=1)

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        shape = self.shape
        kv, index = rows.tensor_split([math.prod(shape.dims)], dim=1)
        self._write_kv(slots, kv.contiguous().view(-1, *shape.dims))
        if shape.index_width:
            by_layer = index.reshape(-1, shape.num_layers, shape.index_width).transpose(0, 1)
            self.index_keys[:, torch.tensor(slots)] = by_layer

    @abstractmethod
    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        """[slots, *shape.dims]"""

    @abstractmethod
    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None: ...
