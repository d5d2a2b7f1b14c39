"""Takes packed weights from a checkpoint, under any layout's names. FP8, NVFP4 and MXFP4 are read here."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_core.errors import SetupError
from kvrelay_core.quantization import Quantization
from kvrelay_kernels.bit_planes import pack_codes, read_plane
from kvrelay_kernels.formats import CHUNK, FORMATS
from kvrelay_kernels.packed import Packed, mxfp4_scales, with_blocks_that_fit
from pod_engine.models.weights.integers import has_integers, take_integers
from pod_engine.models.weights.shard import Dim, own_indexes, own_size, whole_size
from pod_engine.models.weights.source import FLOATS, Safetensors

_E8M0 = ("U8", "F8_E8M0")  # a power of two, as its exponent plus 127
_MX_SPAN = FORMATS["MXFP4"].span


def take_packed(
    weights: Safetensors, scheme: Quantization, name: str, outputs: Dim, inputs: Dim
) -> Packed | None:
    """None if this layer was left unquantized."""
    if scheme.integers and has_integers(weights, scheme.integers, name):
        return take_integers(weights, scheme.integers, name, outputs, inputs)
    codes_name = f"{name}.weight_packed" if f"{name}.weight_packed" in weights else f"{name}.weight"
    num_outputs, num_inputs = own_size(outputs), own_size(inputs)
    match weights.peek(codes_name).dtype:
        case "F8_E4M3":
            # Despite its name, the first is a factor like the second.
            suffix = "weight_scale_inv" if f"{name}.weight_scale_inv" in weights else "weight_scale"
            return take_scaled(weights, scheme, codes_name, f"{name}.{suffix}", outputs, inputs)
        case "I8" | "U8" if f"{name}.weight_scale_inv" in weights:
            return take_scaled(weights, scheme, codes_name, f"{name}.weight_scale_inv", outputs, inputs)
        case "U8":
            if num_inputs % (span := FORMATS["nvfp4"].span):
                raise SetupError(
                    f"{codes_name} in {weights.folder} is NVFP4, so its {num_inputs} inputs must be whole 16s"
                )
            codes = weights.take(codes_name, outputs, inputs // 2, dtypes=("U8",))
            scales = _bytes(weights, f"{name}.weight_scale", outputs, inputs // span)
            # compressed-tensors divides by its scale for the whole tensor, and ModelOpt multiplies.
            divides = codes_name.endswith("_packed")
            whole_name = f"{name}.weight_global_scale" if divides else f"{name}.weight_scale_2"
            whole = _checked(weights, whole_name, weights.take(whole_name).float() ** (-1 if divides else 1))
            format = with_blocks_that_fit(FORMATS["nvfp4"], num_inputs)
            halves = (whole / 2).expand(num_outputs, math.ceil(num_inputs / format.block)).contiguous()
            sub_scales = _padded(scales, CHUNK // span).view(torch.float8_e4m3fn)
            return Packed(format, num_inputs, _from_pairs(codes), halves, sub_scales=sub_scales)
    return None


def take_scaled(
    weights: Safetensors, scheme: Quantization, codes_name: str, scales_name: str, *shape: Dim
) -> Packed:
    """A matrix or a stack, in FP8 or else in MXFP4 with two codes to a byte."""
    *rows, inputs = shape
    if weights.peek(codes_name).dtype == "F8_E4M3":
        codes = _padded(_bytes(weights, codes_name, *shape), FORMATS["fp8"].block)
        scales = _fp8_scales(weights, scheme, scales_name, *shape)
        return Packed(FORMATS["fp8"], own_size(inputs), codes, scales)
    _check_mxfp4(weights, codes_name, inputs)
    pairs = weights.take(codes_name, *rows, inputs // 2, dtypes=("I8", "U8"))
    return _mxfp4(weights, pairs.view(torch.uint8), scales_name, *shape)


def take_mxfp4(weights: Safetensors, name: str, count: Dim, outputs: Dim, inputs: Dim) -> Packed:
    """A stack of matrices, stored as NAME_blocks and NAME_scales."""
    _check_mxfp4(weights, name, inputs)
    codes = weights.take(f"{name}_blocks", count, outputs, inputs // _MX_SPAN, _MX_SPAN // 2, dtypes=("U8",))
    return _mxfp4(weights, codes.flatten(2), f"{name}_scales", count, outputs, inputs)


def _check_mxfp4(weights: Safetensors, name: str, inputs: Dim) -> None:
    if own_size(inputs) % _MX_SPAN:
        raise SetupError(
            f"{name} in {weights.folder} is MXFP4, so its {own_size(inputs)} inputs must be whole 32s"
        )


def _mxfp4(weights: Safetensors, pairs: Tensor, scales_name: str, *shape: Dim) -> Packed:
    *rows, inputs = shape
    scales = weights.take(scales_name, *rows, inputs // _MX_SPAN, dtypes=_E8M0).view(torch.uint8)
    if (scales == 255).any():
        raise SetupError(f"{weights.described(scales_name)} has a NaN")
    return Packed(FORMATS["MXFP4"], own_size(inputs), _from_pairs(pairs), mxfp4_scales(scales))


def _from_pairs(codes: Tensor) -> Tensor:
    """From bytes that each hold two consecutive codes."""
    return pack_codes(_padded(read_plane(codes, 4, 1), CHUNK), 4)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[-1] % multiple))


def _bytes(weights: Safetensors, name: str, *shape: Dim) -> Tensor:
    """The kernels would read E4M3's NaN as a number."""
    codes = weights.take(name, *shape, dtypes=("F8_E4M3",)).view(torch.uint8)
    if ((codes & 127) == 127).any():
        raise SetupError(f"{weights.described(name)} has a NaN")
    return codes


def _fp8_scales(weights: Safetensors, scheme: Quantization, name: str, *dims: Dim) -> Tensor:
    *stack, outputs, inputs = dims
    counts = [*map(whole_size, stack)]
    shape, span = weights.peek(name).shape, FORMATS["fp8"].span
    rows, starts = own_indexes(outputs), own_indexes(inputs)[::span]
    outputs, inputs = whole_size(outputs), whole_size(inputs)
    whole_row = math.ceil(inputs / span) * span
    for block in ((outputs, whole_row), (1, whole_row), *scheme.blocks):
        grid = (math.ceil(outputs / block[0]), math.ceil(inputs / block[1]))
        flat = [[], [1]] if grid == (1, 1) else [[outputs]] if grid == (outputs, 1) else []
        if list(shape) in [counts + each for each in ([*grid], [grid[0], 1, grid[1], 1], *flat)]:
            stored = weights.take(name, *shape, dtypes=FLOATS + _E8M0)
            stored = stored.view(torch.float8_e8m0fnu) if stored.itemsize == 1 else stored
            scales = _checked(weights, name, stored.float()).view(*counts, *grid)
            return scales[..., starts // block[1]][..., rows // block[0], :]
    raise SetupError(
        f"{weights.described(name)} has the shape {shape}, which is no scale for the tensor, "
        f"for each of its {outputs} outputs, or for the config's blocks"
    )


def _checked(weights: Safetensors, name: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise SetupError(f"{weights.described(name)} gives a scale that is NaN or infinite")
    return scales
