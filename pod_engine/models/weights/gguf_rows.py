"""Reads rows of a GGUF file's tensor a slab at a time, so that nothing but the result is held whole."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import TensorInfo
from kvrelay_kernels.fused import Uniform
from kvrelay_kernels.packed import Packed
from pod_engine.models.weights.gguf_blocks import from_gguf

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_SLAB_BYTES = 4 << 20


def read_rows(tensor: TensorInfo, rows: Tensor, columns: Tensor | None) -> Uniform:
    """A matrix of these rows, which count through all outer dimensions. None is all columns."""
    row_bytes = tensor.num_bytes // math.prod(tensor.shape[:-1])
    step, whole = max(1, _SLAB_BYTES // row_bytes), None
    for start in range(0, len(rows), step):
        stored = _mapped(tensor).reshape(-1, row_bytes)[rows[start : start + step].numpy()]
        slab = _decoded(tensor, torch.from_numpy(stored), columns)
        if len(slab) == len(rows):
            return slab
        whole = _with_room(slab, len(rows)) if whole is None else whole
        for target, field in zip(_fields(whole), _fields(slab), strict=True):
            target[start : start + step] = field
    assert whole is not None
    return whole


def slabs_of(tensor: TensorInfo) -> Iterator[memoryview]:
    """Its bytes."""
    for start in range(0, tensor.num_bytes, _SLAB_BYTES):
        yield _mapped(tensor)[start : start + _SLAB_BYTES].data


def _mapped(tensor: TensorInfo) -> NDArray[np.uint8]:
    """Each slab maps it afresh, or the file's pages would pile up in the pod's resident memory."""
    try:
        return np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.num_bytes))
    except OSError as error:
        raise SetupError(f"cannot read {tensor.path}: {error.strerror}") from None
    except ValueError:
        raise SetupError(f"{tensor.path} shrank while it was being read") from None


def _decoded(tensor: TensorInfo, stored: Tensor, columns: Tensor | None) -> Uniform:
    if tensor.type in FLOAT_TYPES:
        plain = stored.view(FLOAT_TYPES[tensor.type])
        return plain if columns is None else plain.index_select(1, columns)
    packed = from_gguf(tensor.type, stored)
    return packed if columns is None else packed.columns(columns)


def _fields(weight: Uniform) -> list[Tensor]:
    return list(weight.fields.values()) if isinstance(weight, Packed) else [weight]


def _with_room(slab: Uniform, num_rows: int) -> Uniform:
    if isinstance(slab, Packed):
        return slab.with_fields(lambda _, field: field.new_empty(num_rows, field.shape[1]))
    return slab.new_empty(num_rows, slab.shape[1])
