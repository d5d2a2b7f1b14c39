"""Rows of a KV pool, as `read` gives them and `write` takes them, from floats and back."""

import math

import torch

from kvrelay_kernels import kv_int8


def nan_rows(shape, count):
    """All bits set is NaN in every float type, and so in a scale too."""
    return torch.full((count, shape.slot_bytes), -1, dtype=torch.int8).view(shape.stored_dtype)


def random_rows(shape, count):
    rows = torch.randn(count, shape.num_layers * (2 * shape.num_heads * shape.head_dim + shape.entry_width))
    if not shape.quantized:
        return rows.to(shape.dtype)
    heads, index = rows.tensor_split([math.prod(shape.dims[:3]) * shape.head_dim], dim=1)
    parts = [kv_int8.encode(heads.unflatten(1, (-1, shape.head_dim))).flatten(1)]
    if shape.entry_width:
        parts.append(index.to(shape.dtype).contiguous().view(torch.int8))
    return torch.cat(parts, dim=1)


def assert_same_int8_rows(shape, ours, theirs):
    """A value that lies between two codes may go either way, once the last bits before it differ."""
    parts = []
    for rows in (ours, theirs):
        heads, index = rows.cpu().tensor_split([math.prod(shape.dims)], dim=1)
        codes, scales = heads.reshape(-1, shape.dims[3]).tensor_split([shape.head_dim], dim=1)
        index = index.flatten().clone().view(shape.dtype) if shape.entry_width else torch.empty(0)
        parts.append((codes.int(), scales.contiguous().view(torch.float32), index))
    (codes, scales, index), (their_codes, their_scales, their_index) = parts
    torch.testing.assert_close(scales, their_scales, rtol=1e-5, atol=0, equal_nan=True)
    torch.testing.assert_close(index, their_index, rtol=1e-2, atol=1e-2, equal_nan=True)
    errors = (codes - their_codes).abs()
    assert errors.max() <= 1
    assert errors.sum() <= 1e-3 * (codes != -1).sum()
