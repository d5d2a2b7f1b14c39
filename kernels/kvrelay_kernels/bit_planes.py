"""Codes of a few bits, packed into bytes.

A plane holds `width` bits of each code. It is a list of runs of so many bytes. A run's first codes take the
lowest bits of its bytes, one code to a byte, the next take the bits above those, and so on.

The kernels' own form is a chunk of 32 codes after another. A chunk is its planes, the low bits' first, and
each plane is one run. Then a shift and a mask of any 32-bit word give four consecutive codes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_kernels.formats import CHUNK
from kvrelay_kernels.native._core import regroup_plane

PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def read_plane(plane: Tensor, width: int, run: int) -> Tensor:
    """From uint8 [..., bytes] to uint8 [..., codes]."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    return (torch.unflatten(plane, -1, (-1, 1, run)) >> shifts & (1 << width) - 1).flatten(-3)


def regroup_planes(planes: Sequence[tuple[Tensor, int, int]]) -> Tensor:
    """The kernels' form of planes of uint8 [blocks, bytes], each given with its width and its run."""
    sizes = [CHUNK * width // 8 for _, width, _ in planes]
    chunks = torch.empty(planes[0][0].numel() // sizes[0], sum(sizes), dtype=torch.uint8)
    for plane, runs in zip(planes, torch.split(chunks, sizes, 1), strict=True):
        regroup_plane(*plane, runs)
    return chunks


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [..., whole chunks of codes] of 4 or 8 bits to the kernels' form."""
    if bits == 8:
        return codes
    low, high = torch.unflatten(codes, -1, (-1, 2, CHUNK // 2)).unbind(-2)
    return torch.add(low, high, alpha=16).flatten(-2)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    chunks, widths = torch.unflatten(packed, -1, (-1, CHUNK * bits // 8)), PLANE_WIDTHS[bits]
    planes = torch.split(chunks, [CHUNK * width // 8 for width in widths], -1)
    low, *high = (
        read_plane(plane, width, plane.shape[-1]) for plane, width in zip(planes, widths, strict=True)
    )
    return (low | high[0] << widths[0] if high else low).flatten(-2)
