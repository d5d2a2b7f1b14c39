"""A matrix on the device, and its product: cuBLAS's for plain rows, and a kernel's for packed ones."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.fused import Uniform
from kvrelay_kernels.triton.packed import packed_linear
from kvrelay_kernels.triton.unpack import to_device
from kvrelay_kernels.weights import Matrix, MatrixPart


def make_part(device: torch.device, weight: Uniform, bias: Tensor | None) -> MatrixPart:
    bias_dtype = weight.dtype if isinstance(weight, Tensor) else torch.float32
    bias = None if bias is None else bias.to(device, bias_dtype).contiguous()
    if isinstance(weight, Tensor):
        return MatrixPart(weight.to(device).contiguous(), bias, weight.shape[-2])
    packed = to_device(weight, device)
    return MatrixPart(packed, bias, packed.shape[-2], packed.format, packed.order)


def products(x: Tensor, matrix: Matrix, dtype: torch.dtype, tile_rows: int) -> Tensor:
    """Before the activation. Packed weights are unpacked to `dtype`."""
    return side_by_side(
        [
            functional.linear(x.to(part.data.dtype), part.data, part.bias)
            if isinstance(part.data, Tensor)
            else packed_linear(x.to(dtype), part, tile_rows)
            for part in matrix.parts
        ]
    )


def side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
