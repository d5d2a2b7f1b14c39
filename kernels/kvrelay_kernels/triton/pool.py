"""The KV pool on the device, and the kernel that gathers and scatters its slots for transfers."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.triton.launch import INTERPRETED, launch, tiles

_TILE_VALUES = 65536 if INTERPRETED else 1024  # the interpreter's time goes by the number of programs


class TritonPool(KVPool):
    """Storage is [layers, heads, slots, 2, head_dim], so that one head's share of a page lies together."""

    def __init__(self, device: Device, shape: KVShape, num_slots: int) -> None:
        storage = device.zeros((shape.num_layers, shape.num_heads, num_slots, 2, shape.head_dim), shape.dtype)
        index_keys = device.zeros((shape.num_layers, num_slots, shape.index_width), shape.dtype)
        super().__init__(shape, storage, index_keys)
        self._device = device

    def pages(self, page_size: int) -> Tensor | None:
        return self.storage.view(*self.storage.shape[:2], self.storage.shape[2] // page_size, -1)

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        rows = self.storage.new_empty(len(slots), self.shape.width)
        self._move(slots, rows, into_pool=False)
        return rows

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        self._move(slots, rows.to(self._device.torch).contiguous(), into_pool=True)

    def _move(self, slots: NDArray[np.int32], rows: Tensor, *, into_pool: bool) -> None:
        shape = self.shape
        launch(
            _move,
            (tiles(rows.numel(), _TILE_VALUES),),
            *(self.storage, self.index_keys if shape.index_width else None, self._device.send(slots), rows),
            *(len(slots), self.storage.shape[2]),
            LAYERS=shape.num_layers,
            HEADS=shape.num_heads,
            DIM=shape.head_dim,
            INDEX_WIDTH=shape.index_width,
            INTO_POOL=into_pool,
            TILE=_TILE_VALUES,
        )


@triton.jit(do_not_specialize=["count", "num_slots"])
def _move(
    storage, index_keys, slots, rows, count, num_slots,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, INDEX_WIDTH: tl.constexpr,
    INTO_POOL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A row is [layers, 2, heads, head_dim], and then [layers, index_width]."""
    KV_WIDTH: tl.constexpr = LAYERS * 2 * HEADS * DIM
    WIDTH: tl.constexpr = KV_WIDTH + LAYERS * INDEX_WIDTH
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, column = cell // WIDTH < count, cell % WIDTH
    slot, vector = tl.load(slots + cell // WIDTH, live, 0), column // DIM
    head = vector // (2 * HEADS) * HEADS + vector % HEADS
    entry = (head * num_slots + slot) * 2 + vector // HEADS % 2
    _copy(rows + cell, storage + entry * DIM + column % DIM, live & (column < KV_WIDTH), INTO_POOL)
    if index_keys is not None:
        own = column - KV_WIDTH
        at = (own // INDEX_WIDTH * num_slots + slot) * INDEX_WIDTH + own % INDEX_WIDTH
        _copy(rows + cell, index_keys + at, live & (own >= 0), INTO_POOL)


@triton.jit
def _copy(in_rows, in_pool, mask, INTO_POOL: tl.constexpr):
    if INTO_POOL:
        tl.store(in_pool, tl.load(in_rows, mask), mask)
    else:
        tl.store(in_rows, tl.load(in_pool, mask), mask)
