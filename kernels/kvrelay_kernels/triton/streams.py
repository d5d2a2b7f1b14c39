"""Hyper-connections: a blend of several residual streams, and their mixing by a doubly stochastic matrix."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.rowwise import load_floats
from kvrelay_kernels.weights import StreamMixing

_TILE_VALUES = 512  # of each stream


def read_streams(streams: Tensor, logits: Tensor, mixing: StreamMixing) -> Tensor:
    out = streams.new_empty(len(streams), streams.shape[1] // mixing.num_streams)
    launch(
        _blend,
        (tiles(out.numel(), _TILE_VALUES),),
        *(streams, logits, out, len(out), mixing.eps),
        STREAMS=mixing.num_streams,
        WIDTH=out.shape[1],
        LOGITS=logits.shape[1],
        TILE=_TILE_VALUES,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _blend(
    streams, logits, out, num_rows, eps,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, LOGITS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row, total = cell // WIDTH, tl.zeros([TILE], tl.float32)
    for stream in tl.static_range(STREAMS):
        share = tl.sigmoid(load_floats(logits + row * LOGITS + stream, row < num_rows)) + eps
        total += share * load_floats(
            streams + (row * STREAMS + stream) * WIDTH + cell % WIDTH, row < num_rows
        )
    tl.store(out + cell, total, row < num_rows)


def mix_streams(streams: Tensor, logits: Tensor, mixing: StreamMixing, update: Tensor) -> None:
    columns = min(_TILE_VALUES, padded(update.shape[1]))
    rows = _TILE_VALUES // columns
    launch(
        _mix,
        (tiles(len(streams), rows), tiles(update.shape[1], columns)),
        *(streams, logits, update, len(streams), mixing.eps),
        STREAMS=mixing.num_streams,
        SIDE=padded(mixing.num_streams),
        ROUNDS=mixing.rounds,
        WIDTH=update.shape[1],
        ROWS=rows,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _mix(
    streams, logits, update, num_rows, eps,
    STREAMS: tl.constexpr, SIDE: tl.constexpr, ROUNDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The mix is [rows, to, from]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    to, source = tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    logits += tl.minimum(row, num_rows - 1) * (STREAMS * (2 + STREAMS))
    exists = (to < STREAMS) & (source < STREAMS)
    mix = load_floats(logits + (2 + source) * STREAMS + to, exists)
    mix = tl.where(to < STREAMS, mix, -float("inf"))
    mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
    mix = tl.where(exists, mix / tl.sum(mix, 1, keep_dims=True) + eps, 0)
    mix /= tl.sum(mix, 2, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        mix /= tl.sum(mix, 1, keep_dims=True) + eps
        mix /= tl.sum(mix, 2, keep_dims=True) + eps

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    live, own = (row < num_rows) & (column < WIDTH), streams + row * (STREAMS * WIDTH) + column
    share = 2 * tl.sigmoid(load_floats(logits + STREAMS + to, to < STREAMS))
    total = share * load_floats(update + row * WIDTH + column, live)
    for stream in tl.static_range(STREAMS):
        total += tl.sum(tl.where(source == stream, mix, 0), 2, keep_dims=True) * load_floats(
            own + stream * WIDTH, live
        )
    tl.debug_barrier()  # another thread may have yet to read what this one overwrites
    tl.store(own + to * WIDTH, total, live & (to < STREAMS))
