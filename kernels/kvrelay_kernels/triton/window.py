"""Looks a few rows back, into the forward or into a sequence's state, as the causal convolution does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.rowwise import load_floats, silu

_TILE_VALUES = 2048


def conv(x: Tensor, weight: Tensor, dilation: int, states: Tensor, batch: Batch, extent: Extent) -> Tensor:
    out = torch.empty_like(x)
    _slide(x, weight, out, (len(weight) - 1) * dilation, dilation, states, batch, extent)
    return out


def keep_last_rows(x: Tensor, reach: int, states: Tensor, batch: Batch, extent: Extent) -> None:
    _slide(x, None, None, reach, 1, states, batch, extent)


def history(x: Tensor, states: Tensor, batch: Batch, extent: Extent) -> tuple[object, ...]:
    """The arguments that `locate` and `rows_back` need."""
    return (x, states, states.stride(0), extent.row_sequences, batch.query_starts, batch.state_sources)


def _slide(
    x: Tensor,
    weight: Tensor | None,
    out: Tensor | None,
    reach: int,
    dilation: int,
    states: Tensor,
    batch: Batch,
    extent: Extent,
) -> None:
    columns = min(512, padded(x.shape[1]))
    rows = _TILE_VALUES // columns
    launch(
        _conv_and_keep,
        (tiles(len(x), rows), tiles(x.shape[1], columns)),
        *history(x, states, batch, extent),
        *(batch.positions, batch.state_targets, weight, out, len(x)),
        WIDTH=x.shape[1],
        REACH=reach,
        DILATION=dilation,
        ROWS=rows,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _conv_and_keep(
    x, states, state_stride, row_sequences, query_starts, sources, positions, targets, weight, out, num_rows,
    WIDTH: tl.constexpr, REACH: tl.constexpr, DILATION: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < num_rows) & (column < WIDTH)
    row = tl.minimum(row, num_rows - 1)
    place = locate(x, states, state_stride, row_sequences, query_starts, sources, positions, row, WIDTH)
    if weight is not None:
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(REACH // DILATION + 1):
            earlier = rows_back(place, REACH - tap * DILATION, column, live, WIDTH, REACH)
            total += earlier * tl.load(weight + tap * WIDTH + column, column < WIDTH, 0)
        tl.store(out + row * WIDTH + column, silu(total), live)
    target = tl.load(targets + row).to(tl.int64)
    if tl.max(target) >= 0:
        for index in tl.static_range(REACH):
            kept = rows_back(place, REACH - 1 - index, column, live & (target >= 0), WIDTH, REACH)
            tl.store(states + target * state_stride + index * WIDTH + column, kept, live & (target >= 0))


@triton.jit
def locate(
    x, states, state_stride, row_sequences, query_starts, sources, positions, row, WIDTH: tl.constexpr
):
    """A row's values, its sequence's state, the rows before it in this forward, and whether that is all."""
    sequence = tl.load(row_sequences + row)
    offset = row - tl.load(query_starts + sequence)
    state = states + tl.load(sources + sequence).to(tl.int64) * state_stride
    return x + row * WIDTH, state, offset, tl.load(positions + row) == offset


@triton.jit
def rows_back(place, BACK: tl.constexpr, column, mask, WIDTH: tl.constexpr, REACH: tl.constexpr):
    """A state has the last REACH rows, oldest first."""
    own, state, offset, has_no_past = place
    recent = load_floats(own - BACK * WIDTH + column, mask & (offset >= BACK))
    in_state = mask & (offset < BACK) & (has_no_past == 0)
    return recent + tl.load(state + (REACH - BACK + offset) * WIDTH + column, in_state, 0)
