"""Unpacks a tile of weights in registers, by the fields of its `QuantFormat`."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.bit_planes import PLANE_WIDTHS
from kvrelay_kernels.formats import CHUNK
from kvrelay_kernels.fused import Uniform
from kvrelay_kernels.packed import Packed

_CHUNK = tl.constexpr(CHUNK)


def to_device(weight: Packed, device: torch.device) -> Packed:
    """Neighbouring outputs get their scales side by side, so that a tile's are one short read."""

    def place(name: str, field: Tensor) -> Tensor:
        return field.to(device).contiguous() if name == "codes" else field.to(device).mT.contiguous().mT

    order = None if weight.order is None else weight.order.to(device).contiguous()
    return replace(weight.with_fields(place), order=order)


def tensors_of(weight: Uniform) -> tuple[Tensor | None, ...]:
    """The first argument of `load_weights`. Codes of less than a byte are read as words."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, None
    codes = weight.codes.view({8: torch.uint8, 16: torch.float16}.get(weight.format.bits, torch.int32))
    sub_scales = weight.sub_scales
    if sub_scales is not None and sub_scales.is_floating_point():
        sub_scales = sub_scales.view(torch.uint8)
    return codes, weight.scales, weight.mins, sub_scales, weight.sub_mins


@triton.jit
def load_weights(
    tensors, matrix, output, exists, first,
    FORMAT: tl.constexpr, HEIGHT: tl.constexpr, INPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """[outputs, STEP] of a matrix in a stack, from the stored column `first` on. FORMAT is None if plain.

    Each matrix has HEIGHT rows. Beyond its inputs, the weights are any finite numbers.
    """
    output, exists = output[:, None], exists[:, None]
    row = matrix * HEIGHT + output.to(tl.int64)
    if FORMAT is None:
        weights = _load_columns(tensors[0], row, exists, first, INPUTS, STEP)
    else:
        WIDTH: tl.constexpr = (INPUTS + FORMAT.block - 1) // FORMAT.block * FORMAT.block
        levels = _load_levels(tensors[0], row, exists, first, FORMAT, WIDTH, STEP)
        tile = (matrix, output, exists, first)
        scales = _load_factors(
            tensors[1], tensors[3], tile, _has_e4m3_scales(FORMAT), FORMAT, HEIGHT, WIDTH, STEP
        )
        spans = tl.reshape(levels, [output.shape[0], scales.shape[1], STEP // scales.shape[1]]) * scales
        if FORMAT.has_mins:
            spans -= _load_factors(tensors[2], tensors[4], tile, False, FORMAT, HEIGHT, WIDTH, STEP)
        weights = tl.reshape(spans, [output.shape[0], STEP])
    return weights


@triton.jit
def _load_columns(values, row, exists, first, WIDTH: tl.constexpr, STEP: tl.constexpr):
    column = first + tl.arange(0, STEP)[None, :]
    return tl.load(values + row * WIDTH + column, exists & (column < WIDTH), 0)


@triton.jit
def _load_levels(codes, row, exists, first, FORMAT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr):
    if FORMAT.bits >= 8:
        own = _load_columns(codes, row, exists, first, WIDTH, STEP)
    else:
        chunk = first // _CHUNK + tl.arange(0, STEP // _CHUNK)[None, :]
        words, live = (
            codes + (row * (WIDTH // _CHUNK) + chunk) * FORMAT.bits,
            exists & (chunk < WIDTH // _CHUNK),
        )
        LOW: tl.constexpr = _low_plane_width(FORMAT.bits)
        own = _load_plane(words, live, LOW)
        if FORMAT.bits > LOW:
            own |= _load_plane(words + LOW, live, FORMAT.bits - LOW) << LOW
    if FORMAT.float_codes == "float16":
        levels = own.to(tl.float32)
    elif FORMAT.float_codes == "e4m3":
        levels = e4m3(own)
    else:
        if FORMAT.levels is not None:
            low = tl.full([1, 1], _eight_levels(FORMAT, 0), tl.int64)
            eight = tl.where(own < 8, low, tl.full([1, 1], _eight_levels(FORMAT, 8), tl.int64))
            own = (eight >> (own & 7) * 8).to(tl.int32) & 255
        # These are the bits of the float 2**23 + code. A GPU converts integers at a fraction of this speed.
        levels = (own.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + FORMAT.zero)
    return levels


@triton.jit
def _load_plane(words, live, BITS: tl.constexpr):
    """From each chunk's first word of a plane, [outputs, chunks], to those bits of each code.

    A join keeps a word's codes with the thread that loaded it. A broadcast would load it once for each code.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1]
    run = tl.load(words[:, :, None] + tl.arange(0, BITS)[None, None, :], live[:, :, None], 0)
    run = tl.interleave(run, run >> 16)
    run = tl.interleave(run, run >> 8)
    for doubling in tl.static_range(3):
        if BITS << doubling < 8:
            halves = tl.permute(tl.join(run, run >> (BITS << doubling)), 0, 1, 3, 2)
            run = tl.reshape(halves, [OUTPUTS, CHUNKS, 2 * run.shape[2]])
    return tl.reshape(run & (1 << BITS) - 1, [OUTPUTS, CHUNKS * _CHUNK])


@triton.jit
def _load_factors(
    of_blocks, of_spans, tile, IS_E4M3: tl.constexpr,
    FORMAT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """[outputs, spans, 1]: the scales times the sub-scales, or the mins times the sub-mins."""
    factors = _load_shared(of_blocks, tile, FORMAT.block, HEIGHT, WIDTH, STEP).to(tl.float32)
    OUTPUTS: tl.constexpr = factors.shape[0]
    BLOCKS: tl.constexpr = factors.shape[1]
    SPANS: tl.constexpr = (STEP + FORMAT.span - 1) // FORMAT.span
    factors = tl.broadcast_to(factors[:, :, None], [OUTPUTS, BLOCKS, SPANS // BLOCKS])
    factors = tl.reshape(factors, [OUTPUTS, SPANS])
    if of_spans is not None:
        own = _load_shared(of_spans, tile, FORMAT.span, HEIGHT, WIDTH, STEP)
        factors *= e4m3(own) if IS_E4M3 else own.to(tl.float32)
    return factors[:, :, None]


@triton.jit
def _load_shared(
    values, tile, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """A tile's values of a field that has one for every SIZE inputs, laid out by `to_device`."""
    matrix, output, exists, first = tile
    index = first // SIZE + tl.arange(0, (STEP + SIZE - 1) // SIZE)[None, :]
    cell = (matrix * (WIDTH // SIZE) + index) * HEIGHT + output
    return tl.load(values + cell, exists & (index < WIDTH // SIZE), 0.0)


@triton.constexpr_function
def _low_plane_width(bits):
    return PLANE_WIDTHS[bits][0]


@triton.constexpr_function
def _eight_levels(format, first):
    """As the bytes of an int64."""
    return int.from_bytes(bytes(format.levels[first : first + 8]), "little", signed=True)


@triton.constexpr_function
def _has_e4m3_scales(format):
    return format.sub_scale_dtype == torch.float8_e4m3fn


@triton.jit
def e4m3(codes):
    """sm_80 has no such type. As the bits of a float16, it is 256 times too small."""
    codes = codes.to(tl.int32)
    return float16((codes & 128) << 8 | (codes & 127) << 7) * 256


@triton.jit
def float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
