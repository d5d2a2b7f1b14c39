"""Gives a GGUF file's tensors under the checkpoint's names, and undoes what the converter did to them."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.gguf.header import TensorInfo
from kvrelay_kernels.formats import CHUNK
from kvrelay_kernels.fused import Uniform, Weight, unpacked
from kvrelay_kernels.packed import from_float16
from pod_engine.models.weights.file_formats import Stored
from pod_engine.models.weights.gguf_names import Names, Origin
from pod_engine.models.weights.gguf_rows import FLOAT_TYPES, read_rows, slabs_of
from pod_engine.models.weights.shard import Dim, find_shard, own_indexes, own_size, whole_size
from pod_engine.models.weights.source import FLOATS, WeightFiles

_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class GgufWeights(WeightFiles):
    def __init__(self, checkpoint: Checkpoint, keys: ModelKeys, names: Names, rank: int = 0) -> None:
        self.folder = self._path = keys.header.path
        self._keys, self._tensors, self._rank = keys, keys.header.tensors, rank
        self._keeps_float32 = checkpoint.text.dtype != "float32"
        self._origins: dict[str, list[Origin]] = {}
        for name, origin in _expanded(names, keys.num_layers + checkpoint.mtp):
            self._origins.setdefault(name, []).append(origin)
        self._untaken = {
            name: found[0]
            for name, origins in self._origins.items()
            if (found := [each for each in origins if each.name in (keys if each.is_key else self._tensors)])
        }
        mtp = tuple(f"blk.{index}." for index in range(keys.num_layers, keys.num_blocks))
        self._unused = {name for name in self._tensors if not name.startswith(mtp)}
        self._unused -= set(_ROPE_TENSORS)  # LongRoPE has two, and the config picks one
        self._rows_left: dict[str, int] = {}  # of the tensors that are taken in parts
        self._skipped: set[str] = set()  # wholly or in part
        self._hash = 0
        for name in filter(checkpoint.skips, list(self._untaken)):
            self._claim(name)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._untaken if re.fullmatch(pattern, name)]

    def skip(self, pattern: str) -> None:
        for name in self.names(pattern):
            self._skipped.add(self._claim(name).name)

    def locate(self, name: str) -> Stored:
        tensor = self._tensors[self._claim(name).name]
        return Stored(tensor.path, tensor.offset, tensor.type, list(tensor.shape))

    def take(self, name: str, *shape: Dim, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        origin, sizes = self._claim(name), [*map(whole_size, shape)]
        if origin.is_key:
            return self._numbers(origin.name, *sizes)
        tensor = self._checked(origin, sizes, 0)
        whole = unpacked(read_rows(tensor, torch.arange(math.prod(tensor.shape[:-1])), None))
        values = whole.view(-1, *sizes[1:])[origin.rows(sizes[0])]
        if found := find_shard(shape):
            values = values.index_select(found[0], own_indexes(found[1]))
        return origin.restore(values) if origin.restore else values

    def matrix(self, name: str, outputs: Dim, inputs: Dim) -> Weight:
        return self._matrices(f"{name}.weight", 1, outputs, inputs)[0]

    def stack(self, name: str, count: Dim, outputs: Dim, inputs: Dim) -> Weight:
        return self._matrices(name, count, outputs, inputs)

    def for_product(self, plain: Tensor, dtype: torch.dtype) -> Uniform:
        """Nothing is lost of F16, nor of what stayed F32 among smaller types, such as a router."""
        if plain.dtype == torch.float16:
            return from_float16(plain)
        return plain if plain.dtype == torch.float32 and self._keeps_float32 else plain.to(dtype)

    def finish(self) -> int:
        if left := sorted(self._unused):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SetupError(f"{self._path} has the tensor {left[0]}{more}, which its keys do not call for")
        for name, count in self._rows_left.items():
            if count and name not in self._skipped:
                raise SetupError(
                    f"the tensor {name} in {self._path} has {count} more rows than its keys call for"
                )
        return self._hash

    def _claim(self, name: str) -> Origin:
        if name not in self._untaken:
            origin = self._origins.get(name, [Origin(name)])[0]
            if origin.is_key:
                self._keys.refuse(origin.name, "a list of whole numbers")
            raise SetupError(f"{self._path} lacks the tensor {origin.name}")
        origin = self._untaken.pop(name)
        self._unused.discard(origin.name)
        return origin

    def _numbers(self, key: str, count: int) -> Tensor:
        numbers = self._keys.many(key, int)
        if len(numbers) != count or max(numbers) >= 2**63:
            self._keys.refuse(key, f"a list of {count} numbers of 63 bits")
        return torch.tensor(numbers)

    def _matrices(self, name: str, count: Dim, outputs: Dim, inputs: Dim) -> Uniform:
        origin, sizes = self._claim(name), [*map(whole_size, (count, outputs, inputs))]
        tensor = self._checked(origin, sizes, 1)
        height = math.prod(tensor.shape) // (sizes[0] * sizes[2])
        rows = origin.rows(sizes[1])[own_indexes(outputs)] % height
        columns = origin.columns(sizes[2])[own_indexes(inputs)]
        if tensor.type not in FLOAT_TYPES and not _is_whole_chunks(columns):
            raise SetupError(
                f"the tensor {origin.name} in {self._path} is {tensor.type}, "
                f"so its inputs can be reordered only in whole {CHUNK}s, and its heads are not"
            )
        whole_rows = torch.equal(columns, torch.arange(sizes[2]))
        # A row of a stack is counted through all of its matrices.
        flat = read_rows(
            replace(tensor, shape=(sizes[0] * height, sizes[2])),
            (own_indexes(count)[:, None] * height + rows).flatten(),
            None if whole_rows else columns,
        )
        if isinstance(flat, Tensor):
            return flat.view(own_size(count), len(rows), -1)
        return flat.with_fields(lambda _, field: field.view(own_size(count), len(rows), -1))

    def _checked(self, origin: Origin, sizes: list[int], row_axis: int) -> TensorInfo:
        """The tensor, once it is known to fit. GGUF may leave out a dimension of 1."""
        tensor, wanted = self._tensors[origin.name], list(sizes)
        is_first_part = origin.name not in self._rows_left
        if origin.is_part:
            wanted[row_axis] = height = (tensor.shape or (1,))[0]
            self._rows_left[origin.name] = self._rows_left.get(origin.name, height) - sizes[row_axis]
            if self._rows_left[origin.name] < 0:
                raise SetupError(
                    f"the tensor {origin.name} in {self._path} has fewer rows than its keys call for"
                )
        if _without_ones(tensor.shape) != _without_ones(wanted):
            raise SetupError(
                f"the tensor {origin.name} in {self._path} has the shape {list(tensor.shape)}, "
                f"but the file's keys call for {_without_ones(wanted) or [1]}"
            )
        if is_first_part and not self._rank:  # the other ranks add nothing, so their number doesn't matter
            digest = xxhash.xxh3_64(f"{origin.name} {tensor.type}".encode())
            for slab in slabs_of(tensor):
                digest.update(slab)
            self._hash += digest.intdigest()
        return tensor


def _expanded(names: Names, num_layers: int) -> Iterator[tuple[str, Origin]]:
    """Each tensor's whole name in the checkpoint, with each origin that it may have."""
    layers = [(f"model.layers.{index}.", f"blk.{index}.") for index in range(num_layers)]
    for name, given in names.items():
        prefixes = [("", "")] if name.startswith(("model.", "lm_head")) else layers
        for each in given if isinstance(given, tuple) else (given,):
            origin = Origin(each) if isinstance(each, str) else each
            for (ours, theirs), suffix in itertools.product(prefixes, ("", ".weight", ".bias")):
                yield ours + name + suffix, replace(origin, name=theirs + origin.name + suffix)
    yield from ((name, Origin(name)) for name in _ROPE_TENSORS)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_whole_chunks(columns: Tensor) -> bool:
    starts = columns[::CHUNK] // CHUNK * CHUNK
    return torch.equal(columns, (starts[:, None] + torch.arange(CHUNK)).flatten())
