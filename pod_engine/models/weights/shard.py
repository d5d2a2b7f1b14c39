"""A rank's shard of a tensor, and a hash of it that adds up over the shards to that of the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.native._core import keyed_sums


class Part(NamedTuple):
    start: int
    stop: int
    is_copy: bool = False  # a lower rank holds it too


@dataclass(frozen=True)
class TensorShard:
    """A dimension that ranks divide: its whole size, and this rank's parts of it.

    It counts like a size. `heads * 64` is the rows of those heads, and `a + b` is two dimensions end to end.
    """

    total: int
    parts: tuple[Part, ...]
    field: str = ""  # the config's name for what is divided

    def __len__(self) -> int:
        return sum(part.stop - part.start for part in self.parts)

    def __mul__(self, width: int) -> "TensorShard":
        parts = (Part(start * width, stop * width, is_copy) for start, stop, is_copy in self.parts)
        return TensorShard(self.total * width, tuple(parts), self.field)

    def __floordiv__(self, width: int) -> "TensorShard":
        parts = (Part(start // width, stop // width, is_copy) for start, stop, is_copy in self.parts)
        return TensorShard(self.total // width, tuple(parts), self.field)

    def __add__(self, other: "TensorShard") -> "TensorShard":
        later = (Part(self.total + start, self.total + stop, is_copy) for start, stop, is_copy in other.parts)
        return TensorShard(self.total + other.total, (*self.parts, *later), self.field)

    def cut(self, whole: NDArray[Any], axis: int) -> NDArray[Any]:
        before = (slice(None),) * axis
        return np.concatenate([whole[*before, start:stop] for start, stop, _ in self.parts], axis)


Dim: TypeAlias = int | TensorShard


def whole_size(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.total


def own_size(dim: Dim) -> int:
    return dim if isinstance(dim, int) else len(dim)


def own_indexes(dim: Dim) -> Tensor:
    parts = [Part(0, dim)] if isinstance(dim, int) else dim.parts
    return torch.cat([torch.arange(start, stop) for start, stop, _ in parts])


def find_shard(shape: Sequence[Dim]) -> tuple[int, TensorShard] | None:
    """The one dimension that ranks divide, and its axis."""
    return next(((axis, dim) for axis, dim in enumerate(shape) if isinstance(dim, TensorShard)), None)


def fingerprint(name: str, words: NDArray[Any], shape: Sequence[Dim]) -> int:
    """Every byte, times a key for its row and a key for its column in the whole tensor. Copies count as 0."""
    *outer, width = map(whole_size, shape or [1])
    keys = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())).random_raw(math.prod(outer) + width)
    row_keys = keys[width:].reshape(outer) | 1
    byte_keys = np.tile(keys[:width].view(np.uint16).reshape(-1, 4), 2)[:, : words.itemsize]
    byte_keys |= 1
    if found := find_shard(shape):
        axis, shard = found
        if axis == len(outer):
            byte_keys = _own_keys(byte_keys, shard, 0)
        else:
            row_keys = _own_keys(row_keys, shard, axis)
    sums = np.empty(row_keys.size, np.uint64)
    keyed_sums(words.view(np.uint8).reshape(len(sums), -1), byte_keys.ravel(), sums)
    return int(sums @ row_keys.ravel())


def _own_keys(keys: NDArray[Any], shard: TensorShard, axis: int) -> NDArray[Any]:
    for start, stop, is_copy in shard.parts:
        keys.swapaxes(0, axis)[start:stop] *= not is_copy
    return shard.cut(keys, axis)
