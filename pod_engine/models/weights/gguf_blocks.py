"""Where each GGUF type keeps its codes and scales within a block, and how they become a `Packed`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_kernels.bit_planes import read_plane, regroup_planes
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.packed import Packed, mxfp4_scales


@dataclass(frozen=True)
class _Layout:
    num_bytes: int
    # Each plane's offset, width and run, as in bit_planes.py. The low bits' comes first.
    planes: tuple[tuple[int, int, int], ...]
    scales: Callable[[Tensor], dict[str, Tensor]]  # from [..., blocks, num_bytes]


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16)


def _scale(blocks: Tensor) -> dict[str, Tensor]:
    return {"scales": _half(blocks, 0)}


def _scale_and_offset(blocks: Tensor) -> dict[str, Tensor]:
    return {"scales": _half(blocks, 0), "mins": -_half(blocks, 2)}


def _q2_k(blocks: Tensor) -> dict[str, Tensor]:
    pairs = blocks[..., :16]
    of_spans = {"sub_scales": (pairs & 15).view(torch.int8), "sub_mins": pairs >> 4}
    return {"scales": _half(blocks, 80), "mins": _half(blocks, 82), **of_spans}


def _six_bits(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _q3_k(blocks: Tensor) -> dict[str, Tensor]:
    low, high = read_plane(blocks[..., 96:104], 4, 8), read_plane(blocks[..., 104:108], 2, 4)
    return {"scales": _half(blocks, 108), "sub_scales": _six_bits(low, high)}


def _q4_k(blocks: Tensor) -> dict[str, Tensor]:
    """Eight six-bit sub-scales and sub-mins. The last four of each have their top bits in the first four."""
    scales, mins, rest = blocks[..., 4:16].contiguous().view(torch.int32).unbind(-1)

    def both_halves(first: Tensor, low_bits: Tensor) -> Tensor:
        return torch.stack([first & 0x3F3F3F3F, low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030], -1)

    return {
        "scales": _half(blocks, 0),
        "mins": _half(blocks, 2),
        "sub_scales": both_halves(scales, rest).view(torch.int8),
        "sub_mins": both_halves(mins, rest >> 4).view(torch.uint8),
    }


def _q6_k(blocks: Tensor) -> dict[str, Tensor]:
    return {"scales": _half(blocks, 208), "sub_scales": blocks[..., 192:208].contiguous().view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> dict[str, Tensor]:
    low, high = read_plane(blocks[..., 4:8], 4, 1), read_plane(blocks[..., 2:4], 2, 1)
    return {"scales": _half(blocks, 0), "sub_scales": _six_bits(low, high)}


_LAYOUTS = {
    "Q8_0": _Layout(34, ((2, 8, 32),), _scale),
    "Q4_0": _Layout(18, ((2, 4, 16),), _scale),
    "Q4_1": _Layout(20, ((4, 4, 16),), _scale_and_offset),
    "Q5_0": _Layout(22, ((6, 4, 16), (2, 1, 1)), _scale),
    "Q5_1": _Layout(24, ((8, 4, 16), (4, 1, 1)), _scale_and_offset),
    "Q2_K": _Layout(84, ((16, 2, 32),), _q2_k),
    "Q3_K": _Layout(110, ((32, 2, 32), (0, 1, 32)), _q3_k),
    "Q4_K": _Layout(144, ((16, 4, 32),), _q4_k),
    "Q5_K": _Layout(176, ((48, 4, 32), (16, 1, 32)), _q4_k),
    "Q6_K": _Layout(210, ((0, 4, 64), (128, 2, 32)), _q6_k),
    "IQ4_NL": _Layout(18, ((2, 4, 16),), _scale),
    "IQ4_XS": _Layout(136, ((8, 4, 16),), _iq4_xs),
    "MXFP4": _Layout(17, ((1, 4, 16),), lambda blocks: {"scales": mxfp4_scales(blocks[..., :1])}),
}


def from_gguf(type_name: str, rows: Tensor) -> Packed:
    """`rows` is uint8 [..., outputs, a row's bytes], as the file has them."""
    format, layout = FORMATS[type_name], _LAYOUTS[type_name]
    blocks = torch.unflatten(rows, -1, (-1, layout.num_bytes))
    stored = blocks.reshape(-1, layout.num_bytes)
    planes = [
        (stored[:, at : at + format.block * width // 8], width, run) for at, width, run in layout.planes
    ]
    codes = regroup_planes(planes).view(*rows.shape[:-1], -1)
    if type_name == "Q8_0":
        codes ^= 128  # they are stored with a sign
    scales = {name: field.flatten(-2) for name, field in layout.scales(blocks).items()}
    return Packed(format, blocks.shape[-2] * format.block, codes, **scales)
