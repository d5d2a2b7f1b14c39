"""A mixture of experts with no word to the host: group the choices by expert, multiply, add up.

A choice is one of a row's experts, numbered row * top_k + rank.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Routes
from kvrelay_kernels.triton.activation import activate, activation_constants
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.packed import load_weights, weights_of
from kvrelay_kernels.triton.rowwise import load_floats
from kvrelay_kernels.weights import Experts, Matrix


def mix_experts(x: Tensor, routes: Routes, experts: Experts, extent: Extent) -> Tensor:
    count, top_k, num_choices = experts.count, routes.chosen.shape[1], routes.chosen.numel()
    order, starts = routes.chosen.new_empty(num_choices), routes.chosen.new_empty(count + 1)
    launch(_group, (count,), routes.chosen, order, starts, num_choices, BLOCK=1024)

    def multiply(inputs: Tensor, matrix: Matrix) -> Tensor:
        out, tile = x.new_empty(num_choices, matrix.outputs), extent.tile_rows
        launch(
            _multiply,
            (tiles(matrix.outputs, 64), min(num_choices, num_choices // tile + count)),
            *(inputs, *weights_of(matrix), matrix.bias, out, order, starts),
            None if matrix.gated else routes.weights,
            PACKING=matrix.packing,
            EXPERTS=count,
            ALL=padded(count),
            CHOICES_PER_INPUT=top_k if matrix.gated else 1,
            INPUTS=matrix.inputs,
            OUTPUTS=matrix.outputs,
            ROWS=tile,
            COLUMNS=64,
            STEP=128 // x.itemsize,
            **activation_constants(matrix),
        )
        return out

    parts = multiply(multiply(x, experts.gate_up), experts.down)
    return parts.view(len(x), top_k, -1).sum(1)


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
    x, data, scales, row_scales, bias, out, order, starts, weights, PACKING: tl.constexpr,
    EXPERTS: tl.constexpr, ALL: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    """A tile is some choices of one expert. The product is gated, or else scaled by `weights`."""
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

    HEIGHT: tl.constexpr = 2 * OUTPUTS if weights is None else OUTPUTS
    output, exists = expert.to(tl.int64) * HEIGHT + column, column < OUTPUTS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = total
    for first in range(0, INPUTS, STEP):
        step = first + tl.arange(0, STEP)[None, :]
        own = tl.load(x + choice // CHOICES_PER_INPUT * INPUTS + step, live & (step < INPUTS), 0)
        part = load_weights(data, scales, row_scales, output, exists, first, PACKING, INPUTS, STEP)
        total = tl.dot(own, tl.trans(part.to(own.dtype)), total, input_precision="ieee")
        if weights is None:
            part = load_weights(
                data, scales, row_scales, output + OUTPUTS, exists, first, PACKING, INPUTS, STEP
            )
            up = tl.dot(own, tl.trans(part.to(own.dtype)), up, input_precision="ieee")
    if bias is not None:
        total += load_floats(bias + output, exists)[None, :]
        if weights is None:
            up += load_floats(bias + output + OUTPUTS, exists)[None, :]
    result = activate(
        total, up if weights is None else tl.load(weights + choice, live, 0), FUNCTION, LIMIT, SLOPE
    )
    tl.store(out + choice * OUTPUTS + column[None, :], result, live & exists[None, :])
