"""Launches kernels, and says what the host knows of a forward, which is all that sizes a grid."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter keeps the running program in globals, and transfers launch kernels from a second thread.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Extent:
    """The first sequences of a forward decode, each with its drafts. The others have a chunk each.

    A graph is replayed for any forward with so many rows, so there `num_decoding` is an upper bound.
    """

    row_sequences: Tensor  # [rows] int32, on the device
    num_decoding: int
    num_decode_rows: int
    num_chunks: int = 0
    longest_chunk: int = 0

    @property
    def num_rows(self) -> int:
        return len(self.row_sequences)

    @property
    def tile_rows(self) -> int:
        """For a product that is a kernel of our own."""
        return 64 if self.num_chunks else 16


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """A number that varies between steps must be in `do_not_specialize`, or a step would have to compile."""
    if all(grid):
        _start(kernel, grid, *arguments, **constants)


def _start(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    if not INTERPRETED:
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        return
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):  # masked lanes overflow, as they do on a GPU
        kernel[grid](*arguments, **constants)


def padded(size: int, at_least: int = 1) -> int:
    """A tile's sides are powers of two, and a product needs 16."""
    return max(at_least, 1 << (size - 1).bit_length())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)
