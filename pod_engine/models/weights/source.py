"""Where layers get their tensors from, and the source that reads a checkpoint's folder."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.tensor_names import MERGE_ADVICE, is_adapter, plain_names
from kvrelay_kernels.fused import Uniform, Weight
from pod_engine.models.weights.file_formats import DTYPES, Stored, locate_tensors
from pod_engine.models.weights.shard import Dim, find_shard, fingerprint, own_size, whole_size

FLOATS = ("F32", "BF16", "F16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

log = logging.getLogger(__name__)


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

    def stack(self, name: str, count: Dim, outputs: Dim, inputs: Dim) -> Weight:
        """The same for a tensor that holds a matrix for each expert."""
        return self.take(name, count, outputs, inputs)

    def for_product(self, plain: Tensor, dtype: torch.dtype) -> Uniform:
        """What a model of this dtype keeps of a matrix of floats."""
        return plain.to(dtype)

    def skip(self, pattern: str) -> None:
        """Pass over the tensors whose names match."""

    def rename(self, replacements: Mapping[str, str]) -> None:
        """For a family whose checkpoints have other names too. The patterns are replaced in turn."""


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
    """Names are those of the plain text model, however the files nest them. It also reads torch's files."""

    def __init__(self, checkpoint: Checkpoint, rank: int = 0) -> None:
        self.folder = checkpoint.folder
        self._rank = rank
        self._untaken: dict[str, Stored] = {}
        self._stored_names: dict[str, str] = {}
        self._used_modules = {"model", "lm_head"}  # at the top level
        self._hash = 0
        tensors = _locate_all(checkpoint)
        for stored_name, name in plain_names(tensors).items():
            if checkpoint.skips(name):
                continue
            if is_adapter(name):
                raise SetupError(
                    f"the weights in {self.folder} have an adapter's tensor, {stored_name}; {MERGE_ADVICE}"
                )
            self._add(name, stored_name, tensors[stored_name])

    def rename(self, replacements: Mapping[str, str]) -> None:
        before, self._untaken = self._untaken, {}
        for name, stored in before.items():
            stored_name = self._stored_names.get(name, name)
            for pattern, replacement in replacements.items():
                name = re.sub(pattern, replacement, name)
            self._add(name, stored_name, stored)

    def tie_embedding(self) -> None:
        """For a tied model. Some savers keep its one matrix under the head's name."""
        if _HEAD in self and not self.names(r"model\.embed_tokens\..*"):
            self._untaken[_EMBEDDING] = self._untaken.pop(_HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._untaken if re.fullmatch(pattern, name)]

    def skip(self, pattern: str) -> None:
        for name in self.names(pattern):
            del self._untaken[name]

    def take(self, name: str, *shape: Dim, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        stored, whole_shape = self._claim(name), [*map(whole_size, shape)]
        if stored.shape != whole_shape and not (shape == () and stored.shape == [1]):
            raise SetupError(
                f"{self.described(name)} has the shape {stored.shape}, "
                f"but config.json calls for {whole_shape}"
            )
        if ("F32" if stored.dtype == "F64" else stored.dtype) not in dtypes:
            raise SetupError(f"{self.described(name)} is {stored.dtype}, not {' or '.join(dtypes)}")
        dtype = DTYPES[stored.dtype]
        words = _read(stored, np.dtype(f"i{dtype.itemsize}"), shape)
        if dtype == torch.float64:  # no kernel is that precise
            words, dtype = words.view(np.float64).astype(np.float32).view(np.int32), torch.float32
        if find_shard(shape) or not self._rank:
            self._hash += fingerprint(name, words, shape)
        return torch.from_numpy(words).view(dtype).view([*map(own_size, shape)])

    def described(self, name: str) -> str:
        """For a message, by the name that its file has."""
        return f"the tensor {self._stored_names.get(name, name)} in {self.folder}"

    def peek(self, name: str) -> Stored:
        if name not in self._untaken:
            raise SetupError(f"the weights in {self.folder} lack the tensor {name}")
        return self._untaken[name]

    def locate(self, name: str) -> Stored:
        if (stored := self._claim(name)).strides:
            raise SetupError(f"the tensor {name} in {stored.path} is read in place, so it must be contiguous")
        return stored

    def finish(self) -> int:
        """A module beside the model, such as a value head, has no part in the logits. One within it may."""
        left = sorted(self._untaken)
        if within := [name for name in left if name.partition(".")[0] in self._used_modules]:
            raise SetupError(
                f"the weights in {self.folder} have {self._some(within)}, which config.json does not call for"
            )
        if left and not self._rank:
            log.warning("Passing over %s, which the language model does not use", self._some(left))
        return self._hash

    def _add(self, name: str, stored_name: str, stored: Stored) -> None:
        if name in self._untaken:
            raise SetupError(
                f"the weights in {self.folder} have the tensor {name} twice, "
                f"as {self._stored_names[name]} and as {stored_name}"
            )
        self._untaken[name], self._stored_names[name] = stored, stored_name

    def _claim(self, name: str) -> Stored:
        self.peek(name)
        self._used_modules.add(name.partition(".")[0])
        return self._untaken.pop(name)

    def _some(self, names: list[str]) -> str:
        return f"the tensor {self._stored_names[names[0]]}" + f" and {len(names) - 1} more" * (len(names) > 1)


def _locate_all(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Where several files have a tensor, the index says which one counts."""
    tensors: dict[str, Stored] = {}
    listed = checkpoint.weight_map()
    for path in checkpoint.weight_files():
        for name, stored in locate_tensors(path).items():
            if name in tensors and name not in listed:
                raise SetupError(f"{path} repeats the tensor {name} of another weight file")
            if name not in tensors or listed[name] == path:
                tensors[name] = stored
    return tensors


def _read(stored: Stored, word: np.dtype[Any], shape: Sequence[Dim]) -> NDArray[Any]:
    """Not through the library: it has torch map the whole file as writable, which Linux refuses if an n-gram
    table makes the file larger than memory.
    """
    count = math.prod(stored.shape)
    if stored.strides:
        file, strides = np.memmap(stored.path, mode="r"), [step * word.itemsize for step in stored.strides]
        whole: NDArray[Any] = np.ndarray(stored.shape, word, file, stored.offset, strides)
        found = find_shard(shape)
        return np.array(found[1].cut(whole, found[0]) if found else whole, order="C")
    if stored.path.stat().st_size >= stored.offset + count * word.itemsize:
        if (found := find_shard(shape)) and len(found[1]) < found[1].total:
            axis, shard = found
            return shard.cut(np.memmap(stored.path, word, "r", stored.offset, tuple(stored.shape)), axis)
        if len(words := np.fromfile(stored.path, word, count, offset=stored.offset)) == count:
            return words.reshape(stored.shape or 1)
    raise SetupError(f"the weight file {stored.path} shrank while it was being read")
