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
    num_heads: int  # 0 in a pool of entries alone
    head_dim: int
    dtype: torch.dtype  # the model's
    entry_width: int = 0  # in each layer: the slot's share of an entry, which is a latent or an indexer's key
    quantized: bool = False  # keys and values are as in kv_int8.py. Entries keep `dtype`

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
        entry_bytes = self.num_layers * self.entry_width * self.dtype.itemsize
        return math.prod(self.dims) * self.stored_dtype.itemsize + entry_bytes


@dataclass(eq=False)
class KVPool(ABC):
    """A forward may run while other slots are read or written."""

    shape: KVShape
    storage: Tensor  # [layers, ...] in the back end's own layout
    entries: Tensor  # [layers, slots, entry_width]
    scales: Tensor | None = None  # [layers, ...] if it is quantized, and they are not within `storage`

    @property
    def head_buffers(self) -> list[Tensor]:
        """All that it keeps for each head."""
        return [each for each in (self.storage, self.scales) if each is not None and self.shape.num_heads]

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
        entry_dims = (shape.num_layers, num_slots, shape.entry_width)
        super().__init__(shape, device.zeros(dims, shape.stored_dtype), device.zeros(entry_dims, shape.dtype))

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        parts = [self._read_kv(slots).flatten(1)] if self.shape.num_heads else []
        if self.shape.entry_width:
            entries = self.entries.view(self.shape.stored_dtype)[:, torch.tensor(slots)]
            parts.append(entries.transpose(0, 1).flatten(1).contiguous())
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        shape = self.shape
        kv, entries = rows.tensor_split([math.prod(shape.dims)], dim=1)
        if shape.num_heads:
            self._write_kv(slots, kv.contiguous().view(-1, *shape.dims))
        if shape.entry_width:
            by_layer = torch.unflatten(entries, 1, (shape.num_layers, -1)).transpose(0, 1)
            self.entries.view(rows.dtype)[:, torch.tensor(slots)] = by_layer

    @abstractmethod
    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        """[slots, *shape.dims]"""

    @abstractmethod
    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None: ...
