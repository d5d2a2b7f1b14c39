"""Where layers get their tensors from, and the source that reads safetensors files."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.fused import Uniform, Weight
from pod_engine.models.weights.shard import Dim, find_shard, fingerprint, own_size, whole_size

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
FLOATS = ("F32", "BF16", "F16")
_WRAPPER = re.compile(r"^(model\.)?language_model\.")


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    dtype: str  # as its file's format names it
    shape: list[int]


class WeightSource:
    """This class itself has no files, and gives every tensor without its values.

    A matrix then has its rows and no columns, which costs nothing to join or to reorder. So a model can be
    built in a moment, to learn what it caches and whether its config can work.
    """

    folder = Path()

    def __contains__(self, name: str) -> bool:
        return True

    def take(self, name: str, *shape: Dim, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        """Of a dimension that is a shard, only this rank's parts are read."""
        sizes = [*map(own_size, shape)]
        return torch.ones([*sizes[:-1], 0] if len(sizes) > 1 and not name.endswith("bias") else sizes)

    def matrix(self, name: str, outputs: Dim, inputs: Dim) -> Weight:
        """The weight of the layer of this name, packed if it is stored so."""
        return self.take(f"{name}.weight", outputs, inputs)

    def stack(self, name: str, count: int, outputs: Dim, inputs: Dim) -> Weight:
        """The same for a tensor that holds a matrix for each expert."""
        return self.take(name, count, outputs, inputs)

    def for_product(self, plain: Tensor, dtype: torch.dtype) -> Uniform:
        """What a model of this dtype keeps of a matrix of floats."""
        return plain.to(dtype)

    def skip(self, pattern: str) -> None:
        """Pass over the tensors whose names match."""


class WeightFiles(WeightSource, ABC):
    """A source that accounts for every tensor in its files."""

    @abstractmethod
    def names(self, pattern: str) -> list[str]:
        """Those that match, and are still to be taken."""

    @abstractmethod
    def locate(self, name: str) -> Stored:
        """Take a tensor without reading it."""

    @abstractmethod
    def finish(self) -> int:
        """Return a hash of what was read. The ranks' sum depends on neither their number nor the files'."""


class Safetensors(WeightFiles):
    """Names are those of the text model by itself, also where a multimodal checkpoint nests them."""

    def __init__(self, checkpoint: Checkpoint, rank: int = 0) -> None:
        self.folder = checkpoint.folder
        self._rank = rank
        self._untaken: dict[str, Stored] = {}
        self._hash = 0
        for path in checkpoint.weight_files():
            for stored_name, stored in _locations(path).items():
                name = _WRAPPER.sub(r"\1", stored_name)
                if name in self._untaken:
                    raise SetupError(f"{path} repeats the tensor {name} of another weight file")
                if not checkpoint.skips(name):
                    self._untaken[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._untaken if re.fullmatch(pattern, name)]

    def skip(self, pattern: str) -> None:
        for name in self.names(pattern):
            del self._untaken[name]

    def take(self, name: str, *shape: Dim, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        stored, whole_shape = self.locate(name), [*map(whole_size, shape)]
        if stored.shape != whole_shape and not (shape == () and stored.shape == [1]):
            raise SetupError(
                f"the tensor {name} in {self.folder} has the shape {stored.shape}, "
                f"but config.json calls for {whole_shape}"
            )
        if stored.dtype not in dtypes:
            raise SetupError(
                f"the tensor {name} in {self.folder} is {stored.dtype}, not {' or '.join(dtypes)}"
            )
        dtype = _DTYPES[stored.dtype]
        words = _read(stored, np.dtype(f"i{dtype.itemsize}"), shape)
        if find_shard(shape) or not self._rank:
            self._hash += fingerprint(name, words, shape)
        return torch.from_numpy(words).view(dtype).view([*map(own_size, shape)])

    def peek(self, name: str) -> Stored:
        if name not in self._untaken:
            raise SetupError(f"the weights in {self.folder} lack the tensor {name}")
        return self._untaken[name]

    def locate(self, name: str) -> Stored:
        self.peek(name)
        return self._untaken.pop(name)

    def finish(self) -> int:
        if left := sorted(self._untaken):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SetupError(
                f"the weights in {self.folder} have the tensor {left[0]}{more}, "
                "which config.json does not call for"
            )
        return self._hash


def _read(stored: Stored, word: np.dtype[Any], shape: Sequence[Dim]) -> NDArray[Any]:
    """Not through the library: it has torch map the whole file as writable, which Linux refuses if an n-gram
    table makes the file larger than memory.
    """
    count = math.prod(stored.shape)
    if stored.path.stat().st_size >= stored.offset + count * word.itemsize:
        if (found := find_shard(shape)) and len(found[1]) < found[1].total:
            axis, shard = found
            return shard.cut(np.memmap(stored.path, word, "r", stored.offset, tuple(stored.shape)), axis)
        if len(words := np.fromfile(stored.path, word, count, offset=stored.offset)) == count:
            return words.reshape(stored.shape or 1)
    raise SetupError(f"the weight file {stored.path} shrank while it was being read")


def _locations(path: Path) -> dict[str, Stored]:
    """The library checks a file's header against its size, but doesn't give out the offsets."""
    if not path.is_file():
        raise SetupError(f"the weight file {path} is missing (kvrelay reads safetensors only)")
    try:
        safe_open(path, framework="np")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"the weight file {path} is truncated or damaged: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {
            name: Stored(path, file.tell() + entry["data_offsets"][0], entry["dtype"], entry["shape"])
            for name, entry in header.items()
            if name != "__metadata__"
        }
