"""Pools each group of tokens into one vector. Each row that ends a group or saves a state works alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.rowwise import load_floats
from kvrelay_kernels.triton.window import history
from kvrelay_kernels.weights import Compressor


def compress(x: Tensor, compressor: Compressor, states: Tensor, batch: Batch, extent: Extent) -> Tensor:
    (ratio, width), dim = compressor.bias.shape, compressor.dim
    out, columns = x.new_empty((len(x), dim), dtype=torch.float32), min(256, padded(dim))
    launch(
        _compress,
        (len(x), tiles(dim, columns)),
        *history(x, states, batch, extent),
        *(batch.positions, batch.state_targets, compressor.bias, out),
        DIM=dim,
        RATIO=ratio,
        PARTS=width // dim,
        COLUMNS=columns,
    )
    return out


@triton.jit
def _compress(
    x, states, state_stride, row_sequences, query_starts, sources, positions, targets, bias, out,
    DIM: tl.constexpr, RATIO: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    position, target, live = tl.load(positions + row), tl.load(targets + row).to(tl.int64), column < DIM
    finishes = (position + 1) % RATIO == 0
    if (target < 0) & (finishes == 0):
        return
    sequence = tl.load(row_sequences + row)
    first_position = position - (row - tl.load(query_starts + sequence)).to(tl.int32)
    source = states + tl.load(sources + sequence).to(tl.int64) * state_stride + column
    place = (x + (row - position) * (2 * PARTS * DIM) + column, bias + column, live)
    start = position - position % RATIO  # of the row's group
    begins_here = (start > first_position) | (first_position == 0)

    own = _load_mean(source + 3 * (PARTS - 1) * DIM, column, begins_here, DIM)
    if PARTS == 2:  # the group before has begun this one's mean, and this one begins the next one's
        if start > first_position:
            own = _load_mean(source, column, start - RATIO >= first_position, DIM)
            own = _add(own, place, tl.maximum(start - RATIO, first_position), start, 0, DIM, RATIO, PARTS)
        following = _load_mean(source, column, begins_here, DIM)
        following = _add(
            following, place, tl.maximum(start, first_position), position + 1, 0, DIM, RATIO, PARTS
        )
    own = _add(own, place, tl.maximum(start, first_position), position + 1, PARTS - 1, DIM, RATIO, PARTS)
    tl.store(out + row * DIM + column, own[2] / own[1], live)

    if target >= 0:
        saved, empty = states + target * state_stride + column, (-1e30, 0.0, 0.0)
        if PARTS == 2:
            _store_mean(saved, empty, following, finishes, live, DIM)
            _store_mean(saved + 3 * DIM, following, own, finishes, live, DIM)
        else:
            _store_mean(saved, empty, own, finishes, live, DIM)


@triton.jit
def _load_mean(at, column, is_empty, DIM: tl.constexpr):
    """A running softmax's peak, total and weighted sum."""
    exists = column < tl.where(is_empty, 0, DIM)
    return tl.load(at, exists, -1e30), tl.load(at + DIM, exists, 0), tl.load(at + 2 * DIM, exists, 0)


@triton.jit
def _store_mean(at, if_finished, otherwise, finishes, live, DIM: tl.constexpr):
    for index in tl.static_range(3):
        tl.store(at + index * DIM, tl.where(finishes, if_finished[index], otherwise[index]), live)


@triton.jit
def _add(
    mean, place, start, end, PART: tl.constexpr, DIM: tl.constexpr, RATIO: tl.constexpr, PARTS: tl.constexpr
):
    """One part of the tokens at these positions. `place` has the row that position 0 would have."""
    x, bias, live = place
    peak, total, sums = mean
    for position in range(start, end):
        values = x + (tl.cast(position, tl.int64) * (2 * PARTS) + PART) * DIM
        score = load_floats(values + PARTS * DIM, live) + tl.load(
            bias + (position % RATIO * PARTS + PART) * DIM, live, 0
        )
        highest = tl.maximum(peak, score)
        decay, weight = tl.exp(peak - highest), tl.exp(score - highest)
        peak, total, sums = highest, total * decay + weight, sums * decay + weight * load_floats(values, live)
    return peak, total, sums
