"""Takes AWQ, GPTQ or compressed-tensors' integer weights from a checkpoint.

All three put several codes in each int32 word, the first in the lowest bits. They differ in these:

| Layout | Codes | Scales and zero points | Each input's group |
|---|---|---|---|
| AWQ | [inputs, outputs in words], even outputs first | [groups, outputs] | |
| GPTQ | [inputs in words, outputs] | [groups, outputs] | g_idx |
| pack-quantized | [outputs, inputs in words] | [outputs, groups] | weight_g_idx |

Zero points are always in words of outputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_core.errors import SetupError
from kvrelay_core.quantization import INTEGER_BITS, IntegerScheme
from kvrelay_kernels.bit_planes import pack_codes
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.packed import Packed
from pod_engine.models.weights.shard import Dim, own_indexes, own_size, whole_size
from pod_engine.models.weights.source import Safetensors

_WORDS = ("I32",)
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_SLAB_WORDS = 1 << 16  # a slab's temporaries stay in the cache


@dataclass(frozen=True)
class _Names:
    codes: str
    scales: str
    zeros: str
    groups: str


def _names(scheme: IntegerScheme, layer: str) -> _Names:
    if scheme.layout == "pack-quantized":
        return _Names(*(f"{layer}.weight_{each}" for each in ("packed", "scale", "zero_point", "g_idx")))
    return _Names(*(f"{layer}.{each}" for each in ("qweight", "scales", "qzeros", "g_idx")))


def has_integers(weights: Safetensors, scheme: IntegerScheme, name: str) -> bool:
    """NVFP4's codes have the same name as pack-quantized ones, and are bytes."""
    codes = _names(scheme, name).codes
    return codes in weights and (scheme.layout != "pack-quantized" or weights.peek(codes).dtype != "U8")


def take_integers(
    weights: Safetensors, scheme: IntegerScheme, name: str, outputs: Dim, inputs: Dim
) -> Packed:
    layer = _Layer(weights, scheme, name, outputs, inputs)
    scales, zeros, order = layer.scales(), layer.zero_points(), layer.order()
    # A block lies within one group, also where a rank's inputs begin inside one.
    cuts = (
        []
        if isinstance(inputs, int)
        else [cut for part in inputs.parts for cut in part[:2] if cut < inputs.total]
    )
    block = math.gcd(FORMATS["w4a16"].block, layer.group_size, *cuts)
    groups = own_indexes(inputs)[::block] // (layer.group_size or whole_size(inputs))

    def pack(codes: Tensor) -> Tensor:
        ordered = codes if order is None else codes.index_select(1, order)
        return pack_codes(functional.pad(ordered, (0, -own_size(inputs) % block)), layer.bits)

    codes, scales = layer.own_rows(torch.cat([*map(pack, layer.code_slabs())])), scales[:, groups]
    format = replace(FORMATS["w4a16"], bits=layer.bits, zero=1 << layer.bits - 1)
    mins = sub_mins = None
    if zeros is not None and layer.bits == 4:
        format, mins, sub_mins = FORMATS["w4a16_with_zeros"], scales, zeros[:, groups]
    elif zeros is not None:
        # Levels must fit int8, so these keep the middle as their zero. float32 holds what is left exactly.
        format, scales = replace(format, has_mins=True), scales.float()
        mins = scales * (zeros[:, groups].float() - format.zero)
    format = replace(format, span=block, block=block, scale_dtype=scales.dtype)
    return Packed(format, own_size(inputs), codes, scales, mins, sub_mins=sub_mins, order=order)


def skip_zero_biases(weights: Safetensors) -> None:
    """Of those that no layer took. AutoGPTQ saves a bias of zeros for a layer that has none."""
    for name in weights.names(r"(model\..*|lm_head)\.bias"):
        if weights.take(name, *weights.peek(name).shape).any():
            raise SetupError(
                f"the weights in {weights.folder} have the tensor {name}, which config.json does not call for"
            )


class _Layer:
    """One layer's tensors, with a row for each of this rank's outputs. Shapes tell its bits and groups."""

    def __init__(
        self, weights: Safetensors, scheme: IntegerScheme, name: str, outputs: Dim, inputs: Dim
    ) -> None:
        self._weights, self._scheme, self._outputs, self._inputs = weights, scheme, outputs, inputs
        self._names = _names(scheme, name)
        self._is_transposed = scheme.layout != "pack-quantized"
        num_outputs, num_inputs = whole_size(outputs), whole_size(inputs)
        if num_inputs % 8:
            raise self._error(self._names.codes, f"has {num_inputs} inputs, which must be whole 8s")
        if f"{name}.weight_shape" in weights:
            shape = weights.take(f"{name}.weight_shape", 2, dtypes=("I64", "I32")).tolist()
            if shape != [num_outputs, num_inputs]:
                raise self._error(
                    f"{name}.weight_shape",
                    f"says {shape}, but config.json calls for {[num_outputs, num_inputs]}",
                )

        # Where none fits, `take` will say what the first calls for.
        num_words, num_scales = (
            math.prod(weights.peek(each).shape) for each in (self._names.codes, self._names.scales)
        )
        widths = INTEGER_BITS[:1] if scheme.layout == "awq" else INTEGER_BITS
        self.bits = min(widths, key=lambda bits: num_outputs * num_inputs * bits != 32 * num_words)
        self.group_size = min(
            scheme.group_sizes, key=lambda size: num_outputs * self._num_groups(size) != num_scales
        )
        self._shifts = _AWQ_SHIFTS if scheme.layout == "awq" else tuple(range(0, 32, self.bits))

    def scales(self) -> Tensor:
        scales = self._take(
            self._names.scales, self._outputs, self._num_groups(self.group_size), ("F16", "BF16", "F32")
        )
        if not scales.isfinite().all():
            raise self._error(self._names.scales, "gives a scale that is NaN or infinite")
        return scales

    def zero_points(self) -> Tensor | None:
        """None if they are all the middle code."""
        if self._scheme.symmetric and self._names.zeros not in self._weights:
            return None
        words = self._take(self._names.zeros, self._output_words, self._num_groups(self.group_size))
        if self._scheme.layout == "gptq":
            # Version 1 subtracts 1 from each within the whole word, so a 0 has borrowed from the next.
            words = words.long() + sum(1 << shift for shift in self._shifts)
        zeros = self._split(words, 0)[: whole_size(self._outputs)]
        is_symmetric = self._scheme.symmetric and (zeros == 1 << self.bits - 1).all()
        return None if is_symmetric else zeros[own_indexes(self._outputs)]

    def order(self) -> Tensor | None:
        """With act order, a group's inputs lie all over the row. This lists them group by group."""
        name, count = self._names.groups, whole_size(self._inputs)
        if name not in self._weights:
            return None
        groups, plain = (
            self._weights.take(name, count, dtypes=_WORDS),
            torch.arange(count) // (self.group_size or count),
        )
        if (groups == plain).all() or (groups == -1).all():  # compressed-tensors' mark for no order
            return None
        if not (groups.sort().values == plain).all():
            raise self._error(name, f"does not make groups of {self.group_size or count} inputs")
        if own_size(self._inputs) < count:
            raise self._error(
                name, "has an act order (desc_act), whose groups --tensor-parallel can't divide"
            )
        return groups.argsort(stable=True).int()

    def code_slabs(self) -> Iterator[Tensor]:
        """uint8 [some outputs, inputs]. Together they go through `own_rows`."""
        if self._scheme.layout == "awq":
            words, axis = self._take(self._names.codes, self._output_words, self._inputs), 0
        else:
            words, axis = self._take(self._names.codes, self._outputs, self._inputs // len(self._shifts)), 1
        return (
            self._split(slab.contiguous(), axis)
            for slab in torch.split(words, max(1, _SLAB_WORDS // words.shape[1]))
        )

    def own_rows(self, codes: Tensor) -> Tensor:
        """Ranks may divide AWQ's outputs within a word, so each reads them all."""
        return codes if len(codes) == own_size(self._outputs) else codes[own_indexes(self._outputs)]

    @property
    def _output_words(self) -> int:
        return math.ceil(whole_size(self._outputs) / len(self._shifts))

    def _num_groups(self, size: int) -> int:
        return math.ceil(whole_size(self._inputs) / size) if size else 1

    def _take(self, name: str, rows: Dim, columns: Dim, dtypes: tuple[str, ...] = _WORDS) -> Tensor:
        if self._is_transposed:
            return self._weights.take(name, columns, rows, dtypes=dtypes).T
        return self._weights.take(name, rows, columns, dtypes=dtypes)

    def _split(self, words: Tensor, axis: int) -> Tensor:
        codes = [(words >> shift).to(torch.uint8) for shift in self._shifts]
        return torch.stack(codes, axis + 1).flatten(axis, axis + 1) & (1 << self.bits) - 1

    def _error(self, name: str, problem: str) -> SetupError:
        return SetupError(f"the tensor {name} in {self._weights.folder} {problem}")
