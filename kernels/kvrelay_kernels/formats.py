"""The table of formats that weights stay packed in. No kernel knows a format by name, only these fields."""

from dataclasses import dataclass
from typing import Literal

import torch

CHUNK = 32  # codes are packed so many at a time


@dataclass(frozen=True)
class QuantFormat:
    """A weight is level * (scale * sub-scale) - min * sub-min, in float32. A format may lack the last three.

    A row's inputs come in blocks, with a scale and a min each. A block is one or more spans, with a sub-scale
    and a sub-min each. A code's level is `code - zero`, or else `levels[code] - zero`.
    """

    bits: int
    span: int  # 16, 32, 64 or 128
    block: int  # 32, 64, 128 or 256
    zero: int = 0
    levels: tuple[int, ...] | None = None  # for 4-bit codes, each from 0 to 255
    float_codes: Literal["e4m3", "float16"] | None = None  # a code is itself its level, as such a float
    scale_dtype: torch.dtype = torch.float16  # or bfloat16 or float32; also of the mins
    sub_scale_dtype: torch.dtype | None = None  # int8 or float8_e4m3fn
    has_mins: bool = False
    has_sub_mins: bool = False  # uint8

    @property
    def input_group(self) -> int:
        """Integer products round so many inputs to int8 with one scale."""
        return max(self.span, CHUNK)


# Twice E2M1's values, so that they are whole. The scales are halved.
_E2M1 = tuple(12 + sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))
_IQ4 = tuple(
    128 + level for level in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)

# Those in capitals are GGUF's types.
FORMATS = {
    "F16": QuantFormat(16, 128, 256, float_codes="float16"),
    "Q8_0": QuantFormat(8, 32, 32, zero=128),
    "Q4_0": QuantFormat(4, 32, 32, zero=8),
    "Q4_1": QuantFormat(4, 32, 32, has_mins=True),
    "Q5_0": QuantFormat(5, 32, 32, zero=16),
    "Q5_1": QuantFormat(5, 32, 32, has_mins=True),
    "Q2_K": QuantFormat(2, 16, 256, sub_scale_dtype=torch.int8, has_mins=True, has_sub_mins=True),
    "Q3_K": QuantFormat(3, 16, 256, zero=4, sub_scale_dtype=torch.int8),
    "Q4_K": QuantFormat(4, 32, 256, sub_scale_dtype=torch.int8, has_mins=True, has_sub_mins=True),
    "Q5_K": QuantFormat(5, 32, 256, sub_scale_dtype=torch.int8, has_mins=True, has_sub_mins=True),
    "Q6_K": QuantFormat(6, 16, 256, zero=32, sub_scale_dtype=torch.int8),
    "IQ4_NL": QuantFormat(4, 32, 32, zero=128, levels=_IQ4),
    "IQ4_XS": QuantFormat(4, 32, 256, zero=128, levels=_IQ4, sub_scale_dtype=torch.int8),
    "MXFP4": QuantFormat(4, 32, 32, zero=12, levels=_E2M1, scale_dtype=torch.bfloat16),
    "nvfp4": QuantFormat(
        4, 16, 256, zero=12, levels=_E2M1, scale_dtype=torch.float32, sub_scale_dtype=torch.float8_e4m3fn
    ),
    "fp8": QuantFormat(8, 64, 64, float_codes="e4m3", scale_dtype=torch.float32),
    # AWQ, GPTQ and compressed-tensors, whose checkpoints give the span, the block and the scales' type.
    "w4a16": QuantFormat(4, 128, 128, zero=8),
    "w4a16_with_zeros": QuantFormat(4, 128, 128, has_mins=True, has_sub_mins=True),
    # What --quantize rounds to.
    "int8": QuantFormat(8, 32, 32, zero=128),
    "int4": QuantFormat(4, 64, 64, has_mins=True),
}
