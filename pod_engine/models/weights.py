"""Reads a checkpoint's safetensors files, and accounts for every tensor in them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._untaken: dict[str, Any] = {}  # each tensor's open file
        self._hash = xxhash.xxh3_64()
        for path in checkpoint.weight_files():
            file = _open(path)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in self._untaken:
                    raise SetupError(f"{path} repeats the tensor {name} of another weight file")
                self._untaken[name] = file

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._untaken:
            raise SetupError(f"the weights in {self._folder} lack the tensor {name}")
        tensor: Tensor = self._untaken.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(
                f"the tensor {name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        if tensor.dtype not in _FLOATS:
            raise SetupError(
                f"the tensor {name} in {self._folder} is {tensor.dtype}, not a 16 or 32-bit float"
            )
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def finish(self, harmless_suffixes: Iterable[str]) -> str:
        """Return a hash of what was taken, which doesn't depend on how the files were sharded."""
        left = sorted(name for name in self._untaken if not name.endswith(tuple(harmless_suffixes)))
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise SetupError(
                f"the weights in {self._folder} have the tensor {left[0]}{more}, "
                "which config.json does not call for"
            )
        return self._hash.hexdigest()


def _open(path: Path) -> Any:
    if not path.is_file():
        raise SetupError(f"the weight file {path} is missing (kvrelay reads safetensors only)")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"the weight file {path} is truncated or damaged: {error}") from None
