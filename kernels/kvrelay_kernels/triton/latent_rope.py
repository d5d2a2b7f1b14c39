"""The norm and rope of `LatentRope`, for queries and outputs, and for entries on their way into a pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch, Entries
from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.rowwise import inverse_rms, load_floats
from kvrelay_kernels.weights import LatentRope

_TILE_VALUES = 1024


def turn_heads(x: Tensor, rope: LatentRope, dim: int, batch: Batch) -> Tensor:
    out = torch.empty_like(x)
    _turn_into(out, x, rope, dim, batch, None, 1)
    return out


def store_entries(x: Tensor, rope: LatentRope, entries: Entries) -> None:
    _turn_into(entries.pool, x, rope, entries.dim, entries.batch, entries.batch.slots, entries.ratio)


def _turn_into(
    out: Tensor, x: Tensor, rope: LatentRope, dim: int, batch: Batch, slots: Tensor | None, ratio: int
) -> None:
    count, rows = x.numel() // dim, max(1, _TILE_VALUES // padded(dim))
    launch(
        _turn,
        (tiles(count, rows),),
        *(x, out, batch.positions, slots, rope.rotation, rope.norm, rope.eps, count),
        HEADS=x.shape[1] // dim,
        DIM=dim,
        NORM=0 if rope.norm is None else len(rope.norm),
        PAIRS=rope.rotation.shape[2],
        INTERLEAVED=rope.interleaved,
        SIGN=-1 if rope.backward else 1,
        RATIO=ratio,
        OUT_STRIDE=dim if slots is None else ratio * out.shape[1],
        SLOT_STRIDE=0 if slots is None else slots.stride(0),
        ROWS=rows,
        COLUMNS=padded(dim),
    )


@triton.jit(do_not_specialize=["count"])
def _turn(
    x, out, positions, slots, rotation, norm, eps, count,
    HEADS: tl.constexpr, DIM: tl.constexpr, NORM: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, SIGN: tl.constexpr, RATIO: tl.constexpr, OUT_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, row = tl.arange(0, COLUMNS)[None, :], tl.minimum(head, count - 1) // HEADS
    live, position, target = (head < count) & (column < DIM), tl.load(positions + row), head
    if slots is not None:
        slot = tl.load(slots + row * SLOT_STRIDE)
        live &= (slot >= 0) & ((position + 1) % RATIO == 0)
        position, target = position + 1 - RATIO, (slot // RATIO).to(tl.int64)

    tail = column - (DIM - 2 * PAIRS)
    turns = live & (tail >= 0)
    if INTERLEAVED:
        pair, is_first, apart = tail // 2, tail % 2 == 0, 1
    else:
        pair, is_first, apart = tail % PAIRS, tail < PAIRS, PAIRS
    other = tl.where(is_first, column + apart, column - apart)
    own, paired = load_floats(x + head * DIM + column, live), load_floats(x + head * DIM + other, turns)
    if norm is not None:
        scale = inverse_rms(tl.where(column < NORM, own, 0), NORM, eps)
        own *= tl.where(column < NORM, scale * tl.load(norm + column, column < NORM, 0), 1)
        is_normed = (tail >= 0) & (other < NORM)
        paired *= tl.where(is_normed, scale * tl.load(norm + other, is_normed, 0), 1)
    at = rotation + position.to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(at, turns, 1), SIGN * tl.load(at + PAIRS, turns, 0)
    tl.store(out + target * OUT_STRIDE + column, own * cos + tl.where(is_first, -paired, paired) * sin, live)
