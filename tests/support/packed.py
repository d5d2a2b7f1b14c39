"""Packed weights with every code in them."""

import torch

from kvrelay_kernels.packed import SCALE_SPANS, Packed


def random_packed(packing, *shape):
    *rows, inputs = shape
    num_spans = -(-inputs // SCALE_SPANS[packing])

    def e4m3(*size):
        codes = torch.randint(256, size, dtype=torch.uint8)
        return codes - ((codes & 127) == 127).to(torch.uint8)

    row_scales = (0.5 + torch.rand(*rows, 1)) / (100 * inputs**0.5)
    if packing == "fp8":
        return Packed(packing, inputs, e4m3(*shape), torch.rand(*rows, num_spans), row_scales)
    codes = torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8)
    if packing == "mxfp4":
        return Packed(packing, inputs, codes, torch.randint(120, 133, (*rows, num_spans)).byte(), row_scales)
    return Packed(packing, inputs, codes, e4m3(*rows, num_spans), row_scales / 3)
