"""Products with FP8 and 4-bit weights, which are unpacked in registers, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.packed import SCALE_SPANS
from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.weights import Matrix

_FP8_SPAN, _NVFP4_SPAN, _MXFP4_SPAN = (tl.constexpr(SCALE_SPANS[name]) for name in ("fp8", "nvfp4", "mxfp4"))
_COLUMNS = 64
_ENOUGH_PROGRAMS = 512  # about four for each of an H100's 132 multiprocessors
_MIN_SPLIT_INPUTS = 512  # a shorter loop would spend its time filling its pipeline


def packed_linear(x: Tensor, matrix: Matrix, tile_rows: int) -> Tensor:
    """Decode rows and few outputs make too few programs to fill a card, so those divide the inputs too."""
    out, step = x.new_empty(len(x), len(matrix.data)), 128 // x.itemsize
    row_tiles, column_tiles = tiles(len(x), tile_rows), tiles(out.shape[1], _COLUMNS)
    most_splits = min(_ENOUGH_PROGRAMS // column_tiles, matrix.inputs // _MIN_SPLIT_INPUTS)
    # This must not depend on the number of rows: it picks the kernel, and a step may not compile one.
    is_split = tile_rows == 16 and most_splits > 1
    splits = max(1, min(most_splits, _ENOUGH_PROGRAMS // max(1, row_tiles * column_tiles))) if is_split else 1
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32) if is_split else out
    launch(
        _packed_linear,
        (row_tiles, column_tiles, splits),
        *(x, *weights_of(matrix), matrix.bias, parts, len(x)),
        PACKING=matrix.packing,
        INPUTS=matrix.inputs,
        OUTPUTS=out.shape[1],
        ROWS=tile_rows,
        COLUMNS=_COLUMNS,
        STEP=step,
    )
    if is_split:
        shape = {"OUTPUTS": out.shape[1], "SPLITS": padded(most_splits), "COLUMNS": 256}
        launch(_add_splits, (len(x), tiles(out.shape[1], 256)), parts, out, splits, **shape)
    return out


def weights_of(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The first arguments of `load_weights`."""
    return matrix.data, matrix.scales, matrix.row_scales


@triton.jit(do_not_specialize=["num_rows"])
def _packed_linear(
    x, codes, scales, row_scales, bias, out, num_rows,
    PACKING: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total, exists = tl.zeros([ROWS, COLUMNS], tl.float32), column < OUTPUTS
    NUM_STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    split, splits = tl.program_id(2), tl.num_programs(2)
    for index in range(split * NUM_STEPS // splits, (split + 1) * NUM_STEPS // splits):
        first = index * STEP
        step = first + tl.arange(0, STEP)[None, :]
        own = tl.load(x + row * INPUTS + step, (row < num_rows) & (step < INPUTS), 0)
        weights = load_weights(codes, scales, row_scales, column, exists, first, PACKING, INPUTS, STEP)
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


@triton.jit
def load_weights(
    data, scales, row_scales, output, exists, first,
    PACKING: tl.constexpr, INPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """[outputs, STEP] from the input `first` on, with zeros beyond the matrix. PACKING may be None."""
    output, exists, step = output[:, None], exists[:, None], first + tl.arange(0, STEP)[None, :]
    if PACKING is None:
        weights = tl.load(data + output * INPUTS + step, exists & (step < INPUTS), 0)
    elif PACKING == "fp8":
        scale = tl.load(
            scales + output * ((INPUTS + _FP8_SPAN - 1) // _FP8_SPAN) + first // _FP8_SPAN, exists, 0
        )
        codes = tl.load(data + output * INPUTS + step, exists & (step < INPUTS), 0)
        weights = e4m3(codes) * (scale * tl.load(row_scales + output, exists, 0))
    else:
        pair = first // 2 + tl.arange(0, STEP // 2)[None, :]
        codes = tl.load(data + output * (INPUTS // 2) + pair, exists & (pair < INPUTS // 2), 0).to(tl.int32)
        SPAN: tl.constexpr = _NVFP4_SPAN if PACKING == "nvfp4" else _MXFP4_SPAN
        values = tl.reshape(tl.join(_e2m1(codes), _e2m1(codes >> 4)), [output.shape[0], STEP // SPAN, SPAN])
        span = first // SPAN + tl.arange(0, STEP // SPAN)[None, :]
        stored = tl.load(scales + output * (INPUTS // SPAN) + span, exists & (span < INPUTS // SPAN), 0)
        scale = (
            e4m3(stored) if PACKING == "nvfp4" else (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        )
        scale *= tl.load(row_scales + output, exists, 0)
        weights = tl.reshape(values * scale[:, :, None], [output.shape[0], STEP])
    return weights


@triton.jit
def e4m3(codes):
    """sm_80 has no such type. As the bits of a float16, it is 256 times too small."""
    codes = codes.to(tl.int32)
    return float16((codes & 128) << 8 | (codes & 127) << 7) * 256


@triton.jit
def _e2m1(codes):
    return float16((codes & 8) << 12 | (codes & 7) << 9) * 16384


@triton.jit
def float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
