"""Weights that a checkpoint stores in FP8, NVFP4 or MXFP4, in one form for every layout and back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Packing = Literal["fp8", "nvfp4", "mxfp4"]

# The inputs that share a scale. Coarser FP8 scales are repeated, which adds a sixteenth to those weights.
SCALE_SPANS: dict[Packing, int] = {"fp8": 64, "nvfp4": 16, "mxfp4": 32}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Packed:
    """[outputs, inputs], or a stack of those. A weight is code * (scale * row scale).

    Every row has scales of its own, so rows from several tensors can be put together in any order.
    """

    packing: Packing
    inputs: int
    codes: Tensor  # uint8: an E4M3 each, or two E2M1 with the first in the low half
    scales: Tensor  # [..., outputs, spans]: float32 for FP8; as uint8, E4M3 for NVFP4 and E8M0 for MXFP4
    row_scales: Tensor  # [..., outputs, 1] float32

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor | slice | int | tuple[slice, Tensor] | None) -> "Packed":
        return replace(
            self, codes=self.codes[rows], scales=self.scales[rows], row_scales=self.row_scales[rows]
        )

    def unpacked(self) -> Tensor:
        if self.packing == "fp8":
            values, scales = self.codes.view(torch.float8_e4m3fn).float(), self.scales
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)
            values = torch.tensor([*_E2M1, *(-level for level in _E2M1)])[nibbles.long()]
            kind = torch.float8_e4m3fn if self.packing == "nvfp4" else torch.float8_e8m0fnu
            scales = self.scales.view(kind).float()
        spread = (scales * self.row_scales).repeat_interleave(SCALE_SPANS[self.packing], dim=-1)
        return values * spread[..., : self.inputs]


def join(parts: Sequence[Packed]) -> Packed:
    """Along the first dimension. They have one packing."""
    names = ("codes", "scales", "row_scales")
    codes, scales, row_scales = (torch.cat([getattr(part, name) for part in parts]) for name in names)
    return replace(parts[0], codes=codes, scales=scales, row_scales=row_scales)
