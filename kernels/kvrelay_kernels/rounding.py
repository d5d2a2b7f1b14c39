"""Rounds weights for --quantize, the same way for every back end."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.bit_planes import pack_codes
from kvrelay_kernels.formats import QuantFormat
from kvrelay_kernels.packed import Packed

_SLAB_VALUES = 1 << 18  # a slab's temporaries stay in the cache


def round_weight(weight: Tensor, format: QuantFormat) -> Packed:
    """The format has one span to a block. A block with a NaN gets a NaN scale, and so do its outputs."""
    *outer, inputs = weight.shape
    rows = torch.split(weight.reshape(-1, inputs), max(1, _SLAB_VALUES // inputs))
    slabs = [_round_slab(slab, format) for slab in rows]
    return slabs[0].with_fields(
        lambda name, _: torch.cat([slab.fields[name] for slab in slabs]).view(*outer, -1)
    )


def _round_slab(rows: Tensor, format: QuantFormat) -> Packed:
    inputs, top = rows.shape[1], (1 << format.bits) - 1
    blocks = functional.pad(rows.float(), (0, -inputs % format.block)).view(len(rows), -1, format.block)
    lowest, highest = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)

    def nearest_codes(scales: Tensor, offsets: Tensor | int) -> Tensor:
        return (blocks / scales + offsets).nan_to_num_(format.zero).round_().clamp_(0, top)

    if format.has_mins:
        # The range's ends give first codes, and the line that fits those best gives the scale and the min.
        scales = (highest - lowest) / top
        codes = nearest_codes(scales, -lowest / scales)
        mean_code = codes.mean(2, keepdim=True)
        codes -= mean_code
        fitted = (codes * blocks).sum(2, keepdim=True) / codes.square_().sum(2, keepdim=True).clamp_(min=1)
        scales = fitted.to(format.scale_dtype)
        mins = (fitted * mean_code - blocks.mean(2, keepdim=True)).to(format.scale_dtype)
        codes = nearest_codes(scales, mins.float() / scales)
    else:
        scales, mins = (highest.maximum(-lowest) / (top - format.zero)).to(format.scale_dtype), None
        codes = nearest_codes(scales, format.zero)
    packed = pack_codes(codes.flatten(1).to(torch.uint8), format.bits)
    return Packed(format, inputs, packed, scales[..., 0], None if mins is None else mins[..., 0])
