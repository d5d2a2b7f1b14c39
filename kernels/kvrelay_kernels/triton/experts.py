"""A mixture of experts with no word to the host: group the choices by expert, multiply, add up.

A choice is one of a row's experts, numbered row * top_k + rank.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Routes
from kvrelay_kernels.triton.activation import activate, activation_constants, apply_activation
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.linear import side_by_side
from kvrelay_kernels.triton.rowwise import load_floats
from kvrelay_kernels.triton.unpack import load_weights, tensors_of
from kvrelay_kernels.weights import IDENTITY, Activation, Experts, Matrix, MatrixPart


@dataclass(frozen=True)
class _Choices:
    chosen: Tensor  # each one's matrix
    order: Tensor  # their numbers, sorted by matrix
    starts: Tensor  # [matrices + 1] in `order`
    tile_rows: int

    def multiply(
        self,
        x: Tensor,
        part: MatrixPart,
        activation: Activation,
        weights: Tensor | None = None,
        *,
        gated: bool = False,
    ) -> Tensor:
        """`x` has a row for each choice, or one for several in a row."""
        count, num_choices, tile = len(self.starts) - 1, len(self.order), self.tile_rows
        if part.order is not None:
            x = _in_stored_order(x, self.chosen, part.order, num_choices // len(x))
        out = x.new_empty(num_choices, part.rows // (2 if gated else 1))
        columns = 32 if gated and part.format else 64  # unpacking two tiles of 64 would spill registers
        launch(
            _multiply,
            (tiles(out.shape[1], columns), min(num_choices, num_choices // tile + count)),
            *(x, tensors_of(part.data), part.bias, out, self.order, self.starts, weights),
            FORMAT=part.format,
            GATED=gated,
            EXPERTS=count,
            ALL=padded(count),
            CHOICES_PER_INPUT=num_choices // len(x),
            INPUTS=x.shape[1],
            OUTPUTS=out.shape[1],
            ROWS=tile,
            COLUMNS=columns,
            STEP=128 // x.itemsize,
            **activation_constants(activation),
        )
        return out


def mix_experts(x: Tensor, routes: Routes, experts: Experts, extent: Extent) -> Tensor:
    count, top_k, num_choices = experts.count, routes.chosen.shape[1], routes.chosen.numel()
    order, starts = routes.chosen.new_empty(num_choices), routes.chosen.new_empty(count + 1)
    launch(_group, (count,), routes.chosen, order, starts, num_choices, BLOCK=1024)
    multiply = _Choices(routes.chosen, order, starts, extent.tile_rows).multiply

    gate_up, down = experts.gate_up, experts.down
    if len(gate_up.parts) == 1:
        inner = multiply(x, gate_up.parts[0], gate_up.activation, gated=True)
    else:
        inner = apply_activation(
            side_by_side([multiply(x, part, IDENTITY) for part in gate_up.parts]), gate_up
        )
    outer = side_by_side([multiply(inner, part, down.activation, routes.weights) for part in down.parts])
    return outer.view(len(x), top_k, -1).sum(1)


def grouped_linear(x: Tensor, matrix: Matrix, extent: Extent) -> Tensor:
    """Each group's share of a row is a choice of that group's matrix."""
    count = matrix.num_groups
    numbers = torch.arange((len(x) + 1) * count, dtype=torch.int32, device=x.device)
    own = numbers[:-count].view(len(x), count)
    choices = _Choices(own % count, own.T.flatten(), numbers[: count + 1] * len(x), extent.tile_rows)
    products = [choices.multiply(x.view(-1, matrix.inputs), part, IDENTITY) for part in matrix.parts]
    return apply_activation(side_by_side(products), matrix).view(len(x), -1)


def _in_stored_order(x: Tensor, chosen: Tensor, orders: Tensor, choices_per_input: int) -> Tensor:
    """Each choice's inputs, in the order of its expert's columns."""
    out = x.new_empty(chosen.numel(), x.shape[1])
    constants = {"CHOICES_PER_INPUT": choices_per_input, "INPUTS": x.shape[1], "COLUMNS": 1024}
    launch(_reorder, (len(out), tiles(x.shape[1], 1024)), x, chosen, orders, out, **constants)
    return out


@triton.jit
def _reorder(
    x, chosen, orders, out, CHOICES_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
):
    choice, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(orders + tl.load(chosen + choice) * INPUTS + column, column < INPUTS, 0)
    values = tl.load(x + choice // CHOICES_PER_INPUT * INPUTS + source)
    tl.store(out + choice * INPUTS + column, values, column < INPUTS)


@triton.jit(do_not_specialize=["num_choices"])
def _group(chosen, order, starts, num_choices, BLOCK: tl.constexpr):
    """Each expert counts the choices of those below it, and lists its own after them."""
    expert, below = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        below += (tl.load(chosen + choice, choice < num_choices, expert) < expert).to(tl.int32)
    end = tl.sum(below)
    tl.store(starts, 0, expert == 0)
    for first in range(0, num_choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + choice, choice < num_choices, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, choice, own > 0)
        end += tl.sum(own)
    tl.store(starts + expert + 1, end)


@triton.jit
def _multiply(
    x, tensors, bias, out, order, starts, weights, FORMAT: tl.constexpr, GATED: tl.constexpr,
    EXPERTS: tl.constexpr, ALL: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, UP_OFFSET: tl.constexpr,
):  # fmt: skip
    """A tile is some choices of one expert. The product may be gated, or else scaled by `weights`."""
    tile, each = tl.program_id(1), tl.arange(0, ALL)
    counts = tl.load(starts + each + 1, each < EXPERTS, 0) - tl.load(starts + each, each < EXPERTS, 0)
    is_earlier = tl.cumsum(tl.cdiv(counts, ROWS)) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile -= tl.sum(tl.where(is_earlier, tl.cdiv(counts, ROWS), 0))
    at = tl.load(starts + expert) + tile * ROWS + tl.arange(0, ROWS)[:, None]
    live = at < tl.load(starts + expert + 1)
    choice = tl.load(order + at, live, 0).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)

    HEIGHT: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    matrix, exists = expert.to(tl.int64), column < OUTPUTS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = total
    for first in range(0, INPUTS, STEP):
        step = first + tl.arange(0, STEP)[None, :]
        own = tl.load(x + choice // CHOICES_PER_INPUT * INPUTS + step, live & (step < INPUTS), 0)
        part = load_weights(tensors, matrix, column, exists, first, FORMAT, HEIGHT, INPUTS, STEP)
        total = tl.dot(own, tl.trans(part.to(own.dtype)), total, input_precision="ieee")
        if GATED:
            part = load_weights(
                tensors, matrix, column + OUTPUTS, exists, first, FORMAT, HEIGHT, INPUTS, STEP
            )
            up = tl.dot(own, tl.trans(part.to(own.dtype)), up, input_precision="ieee")
    if bias is not None:
        total += load_floats(bias + matrix * HEIGHT + column, exists)[None, :]
        if GATED:
            up += load_floats(bias + matrix * HEIGHT + column + OUTPUTS, exists)[None, :]
    result = activate(total, up if GATED else None, FUNCTION, LIMIT, SLOPE, UP_OFFSET)
    if weights is not None:
        result *= tl.load(weights + choice, live, 0)
    tl.store(out + choice * OUTPUTS + column[None, :], result, live & exists[None, :])
