"""Codes of a few bits, packed into bytes.

A plane holds `width` bits of each code. It is a list of runs of so many bytes. A run's first codes take the
lowest bits of its bytes, one code to a byte, the next take the bits above those, and so on.

The kernels' own form is a chunk of 32 codes after another. A chunk is its planes, the low bits' first, and
each plane is one run. Then a shift and a mask of any 32-bit word give four consecutive codes.
"""

import torch
from torch import Tensor

from kvrelay_kernels.formats import CHUNK

PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def read_plane(plane: Tensor, width: int, run: int) -> Tensor:
    """From uint8 [..., bytes] to uint8 [..., codes]."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    return (plane.unflatten(-1, (-1, 1, run)) >> shifts & (1 << width) - 1).flatten(-3)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [..., whole chunks of codes] to the kernels' form."""
    planes, low = [], 0
    for width in PLANE_WIDTHS[bits]:
        layers = (codes >> low & (1 << width) - 1).unflatten(-1, (-1, 8 // width, CHUNK * width // 8))
        plane = layers[..., 0, :]
        for index in range(1, 8 // width):
            plane = plane | layers[..., index, :] << index * width
        planes.append(plane)
        low += width
    return torch.cat(planes, -1).flatten(-2)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    first, *others = widths = PLANE_WIDTHS[bits]
    planes = packed.unflatten(-1, (-1, CHUNK * bits // 8)).split([CHUNK * each // 8 for each in widths], -1)
    low, *high = (
        read_plane(plane, width, plane.shape[-1]) for plane, width in zip(planes, widths, strict=True)
    )
    return (low | high[0] << first if others else low).flatten(-2)
