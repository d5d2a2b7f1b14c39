"""Products with packed weights, and lookups of their rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.unpack import load_weights, tensors_of
from kvrelay_kernels.weights import MatrixPart

_COLUMNS = 64
_ENOUGH_PROGRAMS = 512  # about four for each of an H100's 132 multiprocessors
_MIN_SPLIT_INPUTS = 512  # a shorter loop would spend its time filling its pipeline


def packed_linear(x: Tensor, part: MatrixPart, tile_rows: int) -> Tensor:
    """Decode rows and few outputs make too few programs to fill a card, so those divide the inputs too."""
    x = x if part.order is None else x.index_select(1, part.order)
    out, step = x.new_empty(len(x), part.rows), 128 // x.itemsize
    row_tiles, column_tiles = tiles(len(x), tile_rows), tiles(out.shape[1], _COLUMNS)
    most_splits = min(_ENOUGH_PROGRAMS // column_tiles, x.shape[1] // _MIN_SPLIT_INPUTS)
    # This must not depend on the number of rows: it picks the kernel, and a step may not compile one.
    is_split = tile_rows == 16 and most_splits > 1
    splits = max(1, min(most_splits, _ENOUGH_PROGRAMS // max(1, row_tiles * column_tiles))) if is_split else 1
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32) if is_split else out
    launch(
        _packed_linear,
        (row_tiles, column_tiles, splits),
        *(x, tensors_of(part.data), part.bias, parts, len(x)),
        FORMAT=part.format,
        INPUTS=x.shape[1],
        OUTPUTS=out.shape[1],
        ROWS=tile_rows,
        COLUMNS=_COLUMNS,
        STEP=step,
    )
    if is_split:
        shape = {"OUTPUTS": out.shape[1], "SPLITS": padded(most_splits), "COLUMNS": 256}
        launch(_add_splits, (len(x), tiles(out.shape[1], 256)), parts, out, splits, **shape)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _packed_linear(
    x, tensors, bias, out, num_rows,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, exists = tl.zeros([ROWS, COLUMNS], tl.float32), column < OUTPUTS
    NUM_STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    split, splits = tl.program_id(2), tl.num_programs(2)
    for index in range(split * NUM_STEPS // splits, (split + 1) * NUM_STEPS // splits):
        first = index * STEP
        step = first + tl.arange(0, STEP)[None, :]
        own = tl.load(x + row * INPUTS + step, (row < num_rows) & (step < INPUTS), 0)
        weights = load_weights(tensors, 0, column, exists, first, FORMAT, OUTPUTS, INPUTS, STEP)
        total = tl.dot(own, tl.trans(weights.to(own.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, exists, 0).to(tl.float32)[None, :] * (split == 0).to(tl.float32)
    cell = (split * num_rows + row) * OUTPUTS + column[None, :]
    tl.store(out + cell, total, (row < num_rows) & exists[None, :])


@triton.jit(do_not_specialize=["splits"])
def _add_splits(parts, out, splits, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """In a fixed order, which atomic adds would not keep."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell = (split * tl.num_programs(0) + row) * OUTPUTS + column
    total = tl.sum(tl.load(parts + cell, (split < splits) & (column < OUTPUTS), 0), 0, keep_dims=True)
    tl.store(out + row * OUTPUTS + column, total, column < OUTPUTS)


def unpack_rows(table: MatrixPart, rows: Tensor, out: Tensor, first: int) -> Tensor:
    """The table's rows are numbered from `first`. Those that it lacks are zeros."""
    launch(
        _unpack_rows,
        (tiles(len(out), 4), tiles(out.shape[1], 256)),
        *(tensors_of(table.data), table.order, rows, out, len(out), first),
        FORMAT=table.format,
        HEIGHT=table.rows,
        WIDTH=out.shape[1],
        ROWS=4,
        STEP=256,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "first"])
def _unpack_rows(
    tensors, order, rows, out, num_rows, first,
    FORMAT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * STEP
    source = tl.load(rows + row, row < num_rows, -1) - first
    is_held = (source >= 0) & (source < HEIGHT)
    weights = load_weights(tensors, 0, source, is_held, start, FORMAT, HEIGHT, WIDTH, STEP)
    column = start + tl.arange(0, STEP)[None, :]
    live = (row[:, None] < num_rows) & (column < WIDTH)
    if order is not None:
        column = tl.load(order + column, column < WIDTH, 0)
    tl.store(out + row[:, None] * WIDTH + column, weights, live)
