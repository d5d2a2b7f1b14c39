"""Ops on each row by itself: lookups, norms and gates. They compute in float32, whatever they store."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton.launch import launch, padded, tiles

_TILE_VALUES = 1024

Pointwise = Literal["ADD", "MULTIPLY", "SCALE", "SILU", "REPEAT", "GATE", "INJECT"]


def pick_rows(table: Tensor, rows: Tensor, out: Tensor, first: int = 0) -> Tensor:
    """The table's rows are numbered from `first`. Those that it lacks are zeros."""
    grid = (tiles(out.numel(), _TILE_VALUES),)
    launch(
        _pick_rows, grid, table, rows, out, len(out), first, len(table), WIDTH=out.shape[1], TILE=_TILE_VALUES
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "first", "num_held"])
def _pick_rows(table, rows, out, num_rows, first, num_held, WIDTH: tl.constexpr, TILE: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live = cell // WIDTH < num_rows
    source = tl.load(rows + cell // WIDTH, live, 0).to(tl.int64) - first
    is_held = live & (source >= 0) & (source < num_held)
    tl.store(out + cell, tl.load(table + source * WIDTH + cell % WIDTH, is_held, 0.0), live)


def pointwise(
    op: Pointwise, x: Tensor, out: Tensor, logits: Tensor | None = None, scale: float = 1, gain: float = 1
) -> Tensor:
    """Where `x` and `out` differ in width, the wider is that many streams."""
    launch(
        _pointwise,
        (tiles(out.numel(), _TILE_VALUES),),
        *(x, logits, out, len(out), float(scale), float(gain)),
        OP=op,
        X_WIDTH=x.shape[1],
        WIDTH=out.shape[1],
        TILE=_TILE_VALUES,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _pointwise(
    x, logits, out, num_rows, scale, gain,
    OP: tl.constexpr, X_WIDTH: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row, column = cell // WIDTH, cell % WIDTH
    live, at = row < num_rows, row * X_WIDTH + column % X_WIDTH
    value = load_floats(x + at, live)
    if OP == "ADD":
        value += load_floats(out + cell, live)
    elif OP == "MULTIPLY":
        value *= load_floats(out + cell, live)
    elif OP == "SCALE":
        value *= scale
    elif OP == "SILU":
        value = silu(scale * value)
    elif OP == "GATE":
        value *= tl.sigmoid(load_floats(logits + at, live))
        for first in tl.static_range(WIDTH, X_WIDTH, WIDTH):
            value += load_floats(x + at + first, live) * tl.sigmoid(load_floats(logits + at + first, live))
        value /= X_WIDTH // WIDTH
    elif OP == "INJECT":
        share = gain * tl.sigmoid(scale * load_floats(logits + cell // X_WIDTH, live))
        value = load_floats(out + cell, live) + share * value
    tl.store(out + cell, value, live)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, num_streams: int, dtype: torch.dtype
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    _by_stream(_add_rms_norm, out, len(weight) // num_streams, residual, update, weight, eps)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_rms_norm(
    residual, update, weight, eps, out, count,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    stream, column, live = _stream_tile(count, WIDTH, ROWS, COLUMNS)
    cell = stream * WIDTH + column
    total = load_floats(residual + cell, live)
    if update is not None:
        total += load_floats(update + cell, live)
        tl.store(residual + cell, total, live)
    gains = tl.load(weight + stream % STREAMS * WIDTH + column, live, 0)
    tl.store(out + cell, total * inverse_rms(total, WIDTH, eps) * gains, live)


def match_gate(keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
    out = torch.empty_like(keys, dtype=torch.float32)
    _by_stream(_match_gate, out, value.shape[1], keys, queries, value)
    return out


@triton.jit(do_not_specialize=["count"])
def _match_gate(
    keys, queries, value, out, count,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    stream, column, live = _stream_tile(count, WIDTH, ROWS, COLUMNS)
    cell = stream * WIDTH + column
    products = load_floats(keys + cell, live) * load_floats(queries + cell, live)
    match = tl.sum(products, 1, keep_dims=True) / WIDTH**0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    root = tl.where(match > 0, root, tl.where(match < 0, -root, match))
    tl.store(
        out + cell, tl.sigmoid(root) * load_floats(value + stream // STREAMS * WIDTH + column, live), live
    )


def norm_and_gate(x: Tensor, gates: Tensor, weight: Tensor, eps: float, *, sigmoid: bool) -> Tensor:
    """Each head of `x` is as wide as `weight`."""
    out = torch.empty_like(gates)
    _by_stream(_norm_and_gate, out, len(weight), x, gates, weight, eps, SIGMOID=sigmoid)
    return out


@triton.jit(do_not_specialize=["count"])
def _norm_and_gate(
    x, gates, weight, eps, out, count, SIGMOID: tl.constexpr,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, column, live = _stream_tile(count, WIDTH, ROWS, COLUMNS)
    cell = head * WIDTH + column
    values, gate = load_floats(x + cell, live), load_floats(gates + cell, live)
    values *= inverse_rms(values, WIDTH, eps) * tl.load(weight + column, column < WIDTH, 0)
    tl.store(out + cell, values * (tl.sigmoid(gate) if SIGMOID else silu(gate)), live)


def _by_stream(kernel: object, out: Tensor, width: int, *inputs: object, **constants: object) -> None:
    """A program takes whole streams or heads, so that it can sum over each."""
    count, columns = out.numel() // width, padded(width)
    rows = max(1, _TILE_VALUES // columns)
    sizes = {"STREAMS": out.shape[1] // width, "WIDTH": width, "ROWS": rows, "COLUMNS": columns}
    warps = min(16, rows * columns // 256)
    launch(kernel, (tiles(count, rows),), *inputs, out, count, **sizes, **constants, num_warps=warps)


@triton.jit
def _stream_tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    stream = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return stream, column, (stream < count) & (column < WIDTH)


@triton.jit
def load_floats(pointers, mask):
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def inverse_rms(rows, WIDTH: tl.constexpr, eps):
    return tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) / WIDTH + eps)
