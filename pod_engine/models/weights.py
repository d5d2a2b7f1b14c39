"""Reads a checkpoint's safetensors files, and accounts for every tensor in them."""

import json
import math
import re
from collections.abc import Callable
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
from pod_engine.models.cut import Cut, fingerprint

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: list[int]


class Weights:
    """Names have the prefix `model.`, also where a multimodal checkpoint has `model.language_model.`."""

    def __init__(
        self, checkpoint: Checkpoint, cut: Callable[[str], Cut | None] = lambda name: None, rank: int = 0
    ) -> None:
        self.cut = cut
        self._rank = rank
        self.folder = checkpoint.folder
        self._untaken: dict[str, Stored] = {}
        self._hash = 0
        for path in checkpoint.weight_files():
            for stored_name, stored in _locations(path).items():
                name = stored_name.replace("model.language_model.", "model.", 1)
                if name in self._untaken:
                    raise SetupError(f"{path} repeats the tensor {name} of another weight file")
                if not checkpoint.skips(name):
                    self._untaken[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._untaken if re.fullmatch(pattern, name)]

    def take(
        self, name: str, *shape: int, dtypes: tuple[str, ...] = ("F32", "BF16", "F16"), whole: bool = False
    ) -> Tensor:
        """`shape` is that of this rank's slice, unless the whole is asked for."""
        stored, cut, full_shape = (
            self.locate(name),
            None if whole or not shape else self.cut(name),
            list(shape),
        )
        # The ranks' products add up, so only one may add the bias.
        is_shared_bias = cut and cut.axis == -1 and name.endswith(".bias")
        if cut := cut.scaled(shape[cut.axis]) if cut and not is_shared_bias else None:
            full_shape[cut.axis] = cut.total
        if stored.shape != full_shape and not (shape == () and stored.shape == [1]):
            raise SetupError(
                f"the tensor {name} in {self.folder} has the shape {stored.shape}, "
                f"but config.json calls for {full_shape}"
            )
        if stored.dtype not in dtypes:
            raise SetupError(
                f"the tensor {name} in {self.folder} is {stored.dtype}, not {' or '.join(dtypes)}"
            )
        dtype = _DTYPES[stored.dtype]
        words = _read(stored, np.dtype(f"i{dtype.itemsize}"), cut)
        if not (cut.is_copy if cut else self._rank):
            self._hash += fingerprint(name, words, stored.shape, cut)
        tensor = torch.from_numpy(words).view(dtype).view(shape)
        return tensor.zero_() if is_shared_bias and self._rank else tensor

    def peek(self, name: str) -> Stored:
        if name not in self._untaken:
            raise SetupError(f"the weights in {self.folder} lack the tensor {name}")
        return self._untaken[name]

    def locate(self, name: str) -> Stored:
        """Take a tensor without reading it."""
        self.peek(name)
        return self._untaken.pop(name)

    def finish(self) -> int:
        """Return a hash of what was read. The ranks' sum depends on neither their number nor the files'."""
        if left := sorted(self._untaken):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SetupError(
                f"the weights in {self.folder} have the tensor {left[0]}{more}, "
                "which config.json does not call for"
            )
        return self._hash


def _read(stored: Stored, word: np.dtype[Any], cut: Cut | None) -> NDArray[Any]:
    """Not through the library: it has torch map the whole file as writable, which Linux refuses if an n-gram
    table makes the file larger than memory.
    """
    count = math.prod(stored.shape)
    if stored.path.stat().st_size >= stored.offset + count * word.itemsize:
        if cut:
            return cut.apply(np.memmap(stored.path, word, "r", stored.offset, tuple(stored.shape)))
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
