"""Finds where each tensor lies in a safetensors file or a torch.save file, and reads none of them."""

import json
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from kvrelay_core.errors import SetupError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    dtype: str  # as safetensors or GGUF names it
    shape: list[int]
    strides: tuple[int, ...] | None = None  # in values, if they don't lie row after row


def locate_tensors(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise SetupError(f"the weight file {path} is missing")
    return _in_safetensors(path) if path.suffix == ".safetensors" else _in_torch_file(path)


def _in_safetensors(path: Path) -> dict[str, Stored]:
    """The library checks a file's header against its size, but doesn't give out the offsets."""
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


def _in_torch_file(path: Path) -> dict[str, Stored]:
    """On the meta device, torch reads no values, and notes each storage's offset in the archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it has been compressed since torch.save wrote it")
        state = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise SetupError(
            f"the weight file {path} holds more than tensors, and kvrelay runs no code from a checkpoint; "
            "save the model with save_pretrained()"
        ) from None
    except Exception as error:  # torch raises nothing narrower
        reason = str(error).partition("\n")[0]
        raise SetupError(f"the weight file {path} is truncated or damaged: {reason}") from None
    if not isinstance(state, dict):
        raise SetupError(f"the weight file {path} must hold a state dict, not a {type(state).__name__}")
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    return {
        str(name): Stored(
            path,
            vars(tensor.untyped_storage())["_checkpoint_offset"] + tensor.storage_offset() * tensor.itemsize,
            dtype_names.get(tensor.dtype, str(tensor.dtype)),
            list(tensor.shape),
            None if tensor.is_contiguous() else tensor.stride(),
        )
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor)
    }
