"""Rows of a KV pool, as `read` gives them and `write` takes them, from floats and back."""

import math

import torch

from kvrelay_kernels import kv_int8


def nan_rows(shape, count):
    """All bits set is NaN in every float type, and so in a scale too."""
    return torch.full((count, shape.slot_bytes), -1, dtype=torch.int8).view(shape.stored_dtype)


def random_rows(shape, count):
    heads = torch.randn(count, *shape.dims[:3], shape.head_dim)
    heads = kv_int8.encode(heads) if shape.quantized else heads.to(shape.dtype)
    index = torch.randn(count, shape.num_layers * shape.index_width).to(shape.dtype)
    return torch.cat([heads.flatten(1), *[index.view(heads.dtype)] * 0], dim=1)
