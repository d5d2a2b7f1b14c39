"""The int8 form of keys and values, in plain torch. Every back end stores the same one.

One head of one token is its int8 codes and then a float32 scale, so a slot's bytes depend on no other token.
A few channels of a key are far larger than the rest, and would leave those only a few levels. So keys are
multiplied by a Hadamard matrix first, which spreads each channel over the others. Queries are multiplied by
it too, which leaves the scores as they were.
"""

import torch
from torch import Tensor

SCALE_BYTES = 4


def hadamard_size(head_dim: int) -> int:
    """A head is transformed in blocks of the largest power of two that divides it."""
    return head_dim & -head_dim


def transform_queries(heads: Tensor) -> Tensor:
    size = hadamard_size(heads.shape[-1])
    blocks = heads.reshape(-1, size)
    for _ in range(size.bit_length() - 1):
        even, odd = blocks[:, 0::2], blocks[:, 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=1)
    return blocks.view(heads.shape)


def transform_keys(heads: Tensor) -> Tensor:
    return transform_queries(heads) / hadamard_size(heads.shape[-1])


def encode(heads: Tensor) -> Tensor:
    """From [..., head_dim] float32. A head with a NaN or an infinity gets NaN for its scale."""
    peaks = heads.abs().amax(-1, keepdim=True)
    scales = (peaks / 127).clamp(min=torch.finfo(torch.float32).tiny) + 0 * peaks
    codes = (heads / scales).nan_to_num().round().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], dim=-1)


def decode(stored: Tensor) -> Tensor:
    scales = stored[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return stored[..., :-SCALE_BYTES] * scales
