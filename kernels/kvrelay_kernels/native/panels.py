"""Lays weights out as csrc/kernels/layout.h and quant_format.h describe."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.arena import Arena
from kvrelay_kernels.fused import Uniform
from kvrelay_kernels.native._core import PANEL, STRIP
from kvrelay_kernels.packed import Packed
from kvrelay_kernels.weights import MatrixPart

_SLAB_BYTES = 1 << 19  # a slab's temporaries stay in the cache
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def make_part(arena: Arena, gated: bool, exact: bool, weight: Uniform, bias: Tensor | None) -> MatrixPart:
    """A gated part holds both the gate's rows and the up rows."""
    stack = weight if len(weight.shape) == 3 else weight[None]
    count, rows, _ = stack.shape
    panel_words = _panels(stack[0][:1]).numel()
    slab_rows = PANEL * max(1, _SLAB_BYTES // (4 * panel_words))
    order = _in_panel_order(rows, gated)

    def slabs() -> Iterator[Tensor]:
        for matrix in (stack[index] for index in range(count)):
            for first in range(0, len(order), slab_rows):
                own = slice(first, first + slab_rows)
                yield _panels(matrix[order[own] if gated else own])

    words = arena.store((count, len(order) // PANEL, panel_words), slabs())
    if bias is not None:
        bias = bias[..., order].flatten().to(torch.float32)
    if isinstance(weight, Packed):
        inputs_order = None if weight.order is None else weight.order.contiguous()
        return MatrixPart(words, bias, rows, weight.format, inputs_order, rounds_inputs=not exact)
    return MatrixPart(words.view(weight.dtype), bias, rows)


def _in_panel_order(rows: int, gated: bool) -> Tensor:
    """The row of each column of the panels. The last row fills the spare ones, which nobody reads."""
    if not gated:
        return torch.arange(math.ceil(rows / PANEL) * PANEL).clamp(max=rows - 1)
    gates = torch.arange(math.ceil(rows / PANEL) * PANEL // 2).clamp(max=rows // 2 - 1).view(-1, PANEL // 2)
    return torch.cat([gates, gates + rows // 2], dim=1).flatten()


def _panels(weight: Uniform) -> Tensor:
    """As 32-bit words."""
    if isinstance(weight, Tensor):  # a word is one column's share of a line, for either dtype
        words = _pad(weight, STRIP).contiguous().view(torch.int32)
        return words.view(-1, STRIP, words.shape[1]).transpose(1, 2)
    num_blocks = weight.scales.shape[1]

    def side_by_side(name: str, field: Tensor) -> Tensor:
        units = _pad(field.contiguous().view(_INTEGERS[4 if name == "codes" else field.itemsize]))
        columns = units.view(-1, PANEL, units.shape[1]).transpose(1, 2).contiguous()
        return columns.view(len(columns), num_blocks, -1).view(torch.int32)

    return torch.cat([side_by_side(*each) for each in weight.fields.items()], dim=2)


def _pad(matrix: Tensor, multiple: int = 1) -> Tensor:
    """To whole panels, and to a multiple of columns."""
    missing = (0, -matrix.shape[1] % multiple, 0, -len(matrix) % PANEL)
    return functional.pad(matrix, missing) if any(missing) else matrix
