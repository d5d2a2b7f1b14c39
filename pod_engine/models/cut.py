"""A rank's slice of a tensor, and a hash of it that adds up over slices to that of the whole."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.native._core import keyed_sums


@dataclass(frozen=True)
class Cut:
    """One rank's ranges of a layer's outputs or inputs."""

    axis: int  # -1 for the inputs
    total: int
    ranges: tuple[range, ...]
    is_copy: bool = False  # a lower rank holds the same

    def scaled(self, length: int) -> "Cut":
        """For a tensor of which the rank holds so many: packed codes and scales are fewer than weights."""
        held = sum(map(len, self.ranges))
        ranges = tuple(range(each.start * length // held, each.stop * length // held) for each in self.ranges)
        return Cut(self.axis, self.total * length // held, ranges, self.is_copy)

    def indexes(self) -> Tensor:
        return torch.cat([torch.arange(each.start, each.stop) for each in self.ranges])

    def apply(self, whole: NDArray[Any]) -> NDArray[Any]:
        axis = self.axis % whole.ndim
        before = (slice(None),) * axis
        return np.concatenate([whole[*before, each.start : each.stop] for each in self.ranges], axis)


def fingerprint(name: str, words: NDArray[Any], shape: list[int], cut: Cut | None) -> int:
    """Every byte, times a key for its row and a key for its column in the whole tensor of this shape."""
    *outer, width = shape or [1]
    keys = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())).random_raw(math.prod(outer) + width)
    row_keys, column_keys = keys[width:].reshape(outer) | 1, keys[:width]
    if cut and cut.axis % len(shape) == len(outer):
        column_keys = cut.apply(column_keys)
    elif cut:
        row_keys = cut.apply(row_keys)
    byte_keys = np.tile(column_keys.view(np.uint16).reshape(-1, 4), 2)[:, : words.itemsize].flatten()
    byte_keys |= 1
    sums = np.empty(row_keys.size, np.uint64)
    keyed_sums(words.view(np.uint8).reshape(len(sums), -1), byte_keys, sums)
    return int(sums @ row_keys.ravel())
