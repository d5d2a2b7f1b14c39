"""Weights that stay packed, in one form for every file layout and back end."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.bit_planes import unpack_codes
from kvrelay_kernels.formats import CHUNK, FORMATS, QuantFormat

Index: TypeAlias = Tensor | slice | int | tuple[slice, Tensor] | None


@dataclass(frozen=True)
class Packed:
    """[outputs, inputs], or a stack of those. `QuantFormat` says what the tensors mean.

    Every row has scales of its own, so rows from several tensors can be put together in any order. Rows are
    padded to whole blocks, with any finite weights.
    """

    format: QuantFormat
    inputs: int
    codes: Tensor  # uint8, as in bit_planes.py; float codes simply follow each other
    scales: Tensor  # [..., outputs, blocks]
    mins: Tensor | None = None
    sub_scales: Tensor | None = None  # [..., outputs, spans]
    sub_mins: Tensor | None = None
    order: Tensor | None = None  # int32 [..., inputs]: which input each stored column is for

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def fields(self) -> dict[str, Tensor]:
        """The tensors that it has of those with a row for each output, in the order of a native block."""
        names = ("scales", "mins", "sub_scales", "sub_mins", "codes")
        return {name: field for name in names if (field := getattr(self, name)) is not None}

    def with_fields(self, change: Callable[[str, Tensor], Tensor]) -> "Packed":
        changed = {name: change(name, field) for name, field in self.fields.items()}
        return replace(self, **changed)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Index) -> "Packed":
        """Picks rows, or a matrix of a stack. None makes a stack of one."""
        if isinstance(index, Tensor) and len(self.shape) == 2:  # this copies whole rows, and is far faster
            return self.with_fields(lambda _, field: field.index_select(0, index))
        picked = self.with_fields(lambda _, field: field[index])
        keeps_order = self.order is None or len(picked.shape) == len(self.shape)
        return picked if keeps_order else replace(picked, order=self.order[index])  # type: ignore[index]

    def columns(self, indexes: Tensor) -> "Packed":
        """Picks stored columns, which must come in whole chunks but for the row's last one.

        Where they cut a block or a span, it becomes several smaller ones with the same scales.
        """
        old, count = self.format, len(indexes)
        if torch.equal(indexes, torch.arange(self.inputs)):
            return self
        breaks = (indexes.diff() != 1).nonzero()[:, 0] + 1
        block = math.gcd(old.block, *breaks.tolist(), *indexes[breaks].tolist(), int(indexes[0]))
        block = math.gcd(block, math.ceil(count / CHUNK) * CHUNK)
        if block < CHUNK:
            raise ValueError(f"packed columns can be picked only in whole chunks of {CHUNK}")
        new = replace(old, block=block, span=min(old.span, block))

        def pick(name: str, field: Tensor) -> Tensor:
            if name == "codes":
                chunks = torch.unflatten(field, -1, (-1, CHUNK * old.bits // 8))
                return chunks[..., indexes[::CHUNK] // CHUNK, :].flatten(-2)
            before, after = (old.span, new.span) if name.startswith("sub_") else (old.block, new.block)
            starts = (indexes[::block, None] + torch.arange(0, block, after)).flatten()
            return field[..., starts // before]

        return replace(self.with_fields(pick), format=new, inputs=count)

    def unpacked(self) -> Tensor:
        """The float32 weights. This is the plain definition that the kernels are tested against."""
        own = self.format
        if own.float_codes:
            kind = torch.float16 if own.float_codes == "float16" else torch.float8_e4m3fn
            levels = self.codes.contiguous().view(kind).float()
        else:
            codes = unpack_codes(self.codes, own.bits)
            levels = (torch.tensor(own.levels)[codes.long()] if own.levels else codes).float() - own.zero

        def spread(of_blocks: Tensor, of_spans: Tensor | None) -> Tensor:
            factors = of_blocks.float().repeat_interleave(own.block // own.span, -1)
            return (factors if of_spans is None else factors * of_spans.float())[..., None]

        spans = torch.unflatten(levels, -1, (-1, own.span)) * spread(self.scales, self.sub_scales)
        if self.mins is not None:
            spans -= spread(self.mins, self.sub_mins)
        weights = spans.flatten(-2)[..., : self.inputs]
        if self.order is None:
            return weights
        return weights.gather(-1, self.order.argsort()[..., None, :].expand(weights.shape))


def with_blocks_that_fit(format: QuantFormat, inputs: int) -> QuantFormat:
    """For a format whose scale is really a whole row's, so that a block may be of any size."""
    block = math.gcd(format.block, math.ceil(inputs / CHUNK) * CHUNK)
    return replace(format, block=block, span=min(format.span, block))


def from_float16(weight: Tensor) -> Packed:
    *outer, inputs = weight.shape
    format = with_blocks_that_fit(FORMATS["F16"], inputs)
    codes = functional.pad(weight, (0, -inputs % CHUNK)) if inputs % CHUNK else weight.contiguous()
    scales = torch.ones(*outer, codes.shape[-1] // format.block, dtype=format.scale_dtype)
    return Packed(format, inputs, codes.view(torch.uint8), scales)


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """Half of each E8M0 byte's power of two."""
    return (exponents.view(torch.float8_e8m0fnu).float() / 2).to(torch.bfloat16)
