"""The function that follows a product. `Activation` in weights.py defines each one."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton.launch import launch, tiles
from kvrelay_kernels.triton.rowwise import load_floats, silu
from kvrelay_kernels.weights import IDENTITY, Activation, Matrix

_TILE_VALUES = 1024


def apply_activation(products: Tensor, matrix: Matrix) -> Tensor:
    """A gated matrix's products are its gates, and then as many factors."""
    if matrix.activation == IDENTITY and not matrix.gated:
        return products
    out = products.new_empty(len(products), matrix.outputs)
    grid, constants = (tiles(out.numel(), _TILE_VALUES),), activation_constants(matrix.activation)
    launch(
        _apply,
        grid,
        products,
        out,
        len(out),
        GATED=matrix.gated,
        WIDTH=matrix.outputs,
        TILE=_TILE_VALUES,
        **constants,
    )
    return out


def activation_constants(own: Activation) -> dict[str, object]:
    """The last arguments of `activate`."""
    return {
        "FUNCTION": own.function,
        "LIMIT": float(own.limit),
        "SLOPE": float(own.slope),
        "UP_OFFSET": float(own.up_offset),
    }


@triton.jit(do_not_specialize=["num_rows"])
def _apply(
    products, out, num_rows, GATED: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, UP_OFFSET: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live = cell // WIDTH < num_rows
    if GATED:
        gate = products + cell // WIDTH * WIDTH + cell
        value = activate(
            load_floats(gate, live), load_floats(gate + WIDTH, live), FUNCTION, LIMIT, SLOPE, UP_OFFSET
        )
    else:
        value = activate(load_floats(products + cell, live), None, FUNCTION, LIMIT, SLOPE, UP_OFFSET)
    tl.store(out + cell, value, live)


@triton.jit
def activate(
    x, up, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr, UP_OFFSET: tl.constexpr
):
    """`up` is a factor of the result, or None. It writes tanh(y) as 2 * sigmoid(2 * y) - 1."""
    if FUNCTION == "silu":
        x = silu(x)
    elif FUNCTION == "gelu":
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "clamped_silu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x *= tl.sigmoid(SLOPE * x)
    elif FUNCTION == "soft_cap":
        x = LIMIT * (2 * tl.sigmoid(2 / LIMIT * x) - 1)
    if up is not None:
        if FUNCTION == "clamped_silu":
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + UP_OFFSET
        x *= up
    return x
