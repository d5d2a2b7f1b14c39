"""The KV pool on the device, and the kernel that gathers and scatters its slots for transfers."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.triton.launch import INTERPRETED, launch, tiles

_TILE_VALUES = 65536 if INTERPRETED else 1024  # the interpreter's time goes by the number of programs


class TritonPool(KVPool):
    """Storage is [layers, heads, slots, 2, head_dim], so that one head's share of a page lies together.

    Scales are [layers, heads, slots, 2]. Among the codes, they would break the alignment of wide loads.
    """

    def __init__(self, device: Device, shape: KVShape, num_slots: int) -> None:
        vectors = (shape.num_layers, shape.num_heads, num_slots, 2)
        storage = device.zeros((*vectors, shape.head_dim), shape.stored_dtype)
        entries = device.zeros((shape.num_layers, num_slots, shape.entry_width), shape.dtype)
        scales = device.zeros(vectors, torch.float32) if shape.quantized else None
        super().__init__(shape, storage, entries, scales)
        self._device = device

    def pages(self, page_size: int) -> list[Tensor] | None:
        return [each.view(*each.shape[:2], each.shape[2] // page_size, -1) for each in self.head_buffers]

    def read(self, slots: NDArray[np.int32]) -> Tensor:
        rows = self.storage.new_empty(len(slots), self.shape.width)
        self._move(slots, rows, into_pool=False)
        return rows

    def write(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        self._move(slots, rows.to(self._device.torch).contiguous(), into_pool=True)

    def _move(self, slots: NDArray[np.int32], rows: Tensor, *, into_pool: bool) -> None:
        shape = self.shape
        scales = None if self.scales is None else self.scales.view(rows.dtype)
        entries = self.entries.view(rows.dtype) if shape.entry_width else None
        launch(
            _move,
            (tiles(rows.numel(), _TILE_VALUES),),
            *(self.storage, scales, entries, self._device.send(slots), rows),
            *(len(slots), self.storage.shape[2]),
            LAYERS=shape.num_layers,
            HEADS=shape.num_heads,
            DIM=shape.head_dim,
            HEAD_WIDTH=shape.dims[3],
            ENTRY_WIDTH=0 if entries is None else entries.shape[2],
            INTO_POOL=into_pool,
            TILE=_TILE_VALUES,
        )


@triton.jit(do_not_specialize=["count", "num_slots"])
def _move(
    storage, scales, entries, slots, rows, count, num_slots,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr, INTO_POOL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A row is [layers, 2, heads, head_dim and any scale], and then [layers, entry_width]."""
    KV_WIDTH: tl.constexpr = LAYERS * 2 * HEADS * HEAD_WIDTH
    WIDTH: tl.constexpr = KV_WIDTH + LAYERS * ENTRY_WIDTH
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, column = cell // WIDTH < count, cell % WIDTH
    slot = tl.load(slots + cell // WIDTH, live, 0)
    if HEADS > 0:  # a division by 0 is undefined even where its result is masked
        vector = column // HEAD_WIDTH
        head = vector // (2 * HEADS) * HEADS + vector % HEADS
        entry = (head * num_slots + slot) * 2 + vector // HEADS % 2
        element, in_head = column % HEAD_WIDTH, live & (column < KV_WIDTH)
        _copy(rows + cell, storage + entry * DIM + element, in_head & (element < DIM), INTO_POOL)
        if scales is not None:
            scale = scales + entry * (HEAD_WIDTH - DIM) + (element - DIM)
            _copy(rows + cell, scale, in_head & (element >= DIM), INTO_POOL)
    if entries is not None:
        own = column - KV_WIDTH
        at = (own // ENTRY_WIDTH * num_slots + slot) * ENTRY_WIDTH + own % ENTRY_WIDTH
        _copy(rows + cell, entries + at, live & (own >= 0), INTO_POOL)


@triton.jit
def _copy(in_rows, in_pool, mask, INTO_POOL: tl.constexpr):
    if INTO_POOL:
        tl.store(in_pool, tl.load(in_rows, mask), mask)
    else:
        tl.store(in_rows, tl.load(in_pool, mask), mask)
