"""Packed weights with every code in them."""

import math

import torch

from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.packed import Packed


def random_packed(name, *shape, ordered=False):
    """Its weights are about 1 / sqrt(inputs). An `ordered` one has its inputs in a random order."""
    format, (*rows, inputs) = FORMATS[name], shape
    num_blocks = math.ceil(inputs / format.block)
    num_spans = num_blocks * format.block // format.span

    def random_bytes(count, below=256):
        return torch.randint(below, (*rows, count), dtype=torch.uint8)

    def e4m3(count):
        codes = random_bytes(count)
        return codes - ((codes & 127) == 127).to(torch.uint8)

    num_codes = num_blocks * format.block
    if format.float_codes == "float16":
        codes = (torch.randn(*rows, num_codes) * 10 ** -(7 * torch.rand(num_codes))).half().view(torch.uint8)
    else:
        codes = e4m3(num_codes) if format.float_codes else random_bytes(num_codes * format.bits // 8)
    fields = {}
    if format.sub_scale_dtype:
        is_int8 = format.sub_scale_dtype == torch.int8
        fields["sub_scales"] = (random_bytes(num_spans) if is_int8 else e4m3(num_spans)).view(
            format.sub_scale_dtype
        )
    if format.has_sub_mins:
        fields["sub_mins"] = random_bytes(num_spans, 64)
    levels = Packed(format, inputs, codes, torch.ones(*rows, num_blocks), **fields).unpacked()
    size = 1 / (levels.square().mean() * inputs).sqrt()
    if format.has_mins:
        fields["mins"] = (
            torch.rand(*rows, num_blocks) / inputs**0.5 / (32 if format.has_sub_mins else 1)
        ).half()
    if ordered:
        fields["order"] = torch.rand(*rows[:-1], inputs).argsort().int()
    return Packed(
        format, inputs, codes, (size * (0.5 + torch.rand(*rows, num_blocks))).to(format.scale_dtype), **fields
    )
