"""Reads a checkpoint's safetensors files, and accounts for every tensor in them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError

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

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder = checkpoint.folder
        self._untaken: dict[str, Stored] = {}
        self._hash = xxhash.xxh3_64()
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

    def take(self, name: str, *shape: int, dtypes: tuple[str, ...] = ("F32", "BF16", "F16")) -> Tensor:
        stored = self.locate(name)
        if stored.shape != list(shape) and not (shape == () and stored.shape == [1]):
            raise SetupError(
                f"the tensor {name} in {self.folder} has the shape {stored.shape}, "
                f"but config.json calls for {list(shape)}"
            )
        if stored.dtype not in dtypes:
            raise SetupError(
                f"the tensor {name} in {self.folder} is {stored.dtype}, not {' or '.join(dtypes)}"
            )
        # Not through the library: it has torch map the whole file as writable, which Linux refuses if an
        # n-gram table makes the file larger than memory.
        tensor = torch.empty(shape, dtype=_DTYPES[stored.dtype])
        data = tensor.view(-1).view(torch.uint8).numpy().data
        with stored.path.open("rb") as file:
            file.seek(stored.offset)
            if file.readinto(data) != len(data):
                raise SetupError(f"the weight file {stored.path} shrank while it was being read")
        self._hash.update(data)
        return tensor

    def peek(self, name: str) -> Stored:
        if name not in self._untaken:
            raise SetupError(f"the weights in {self.folder} lack the tensor {name}")
        return self._untaken[name]

    def locate(self, name: str) -> Stored:
        """Take a tensor without reading it."""
        self.peek(name)
        return self._untaken.pop(name)

    def finish(self) -> str:
        """Return a hash of what was read, which doesn't depend on how the files were sharded."""
        if left := sorted(self._untaken):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SetupError(
                f"the weights in {self.folder} have the tensor {left[0]}{more}, "
                "which config.json does not call for"
            )
        return self._hash.hexdigest()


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
