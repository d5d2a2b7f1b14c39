"""Reads how a checkpoint is quantized, and refuses the schemes that kvrelay can't run."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

# Of a checkpoint, however they are stored: the MTP head, and all that is not the text model.
UNUSED_PARTS = r"^(model\.)?(mtp|visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\."

_MODELOPT_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_MODELOPT_BLOCKS, "NVFP4", "W4A16_NVFP4")
_COMPRESSED_FORMATS = (
    "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "pack-quantized", "mixed-precision"
)  # fmt: skip
INTEGER_BITS = (4, 8)
# Bits, type and strategy.
_COMPRESSED_WEIGHTS = [
    *((8, "float", each) for each in ("tensor", "channel", "block")),
    (4, "float", "tensor_group"),
    *((bits, "int", each) for bits in INTEGER_BITS for each in ("group", "channel")),
]
WHOLE_ROW = 0  # as a group's size. Every number divides it, so a row can be cut anywhere

# ModelOpt's, AutoGPTQ's and AutoAWQ's own files. They count where config.json has no quantization_config.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


@dataclass(frozen=True)
class IntegerScheme:
    """A weight is (code - zero point) * scale. A group of an output's inputs shares the last two."""

    layout: Literal["awq", "gptq", "gptq_v2", "pack-quantized"]
    group_sizes: tuple[int, ...]  # layers may differ
    symmetric: bool  # some layers' zero points are the middle code, and need not be stored


@dataclass(frozen=True)
class Quantization:
    """Which tensors are packed, and how, shows in the weight files. Only a block's size doesn't always."""

    blocks: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that may share an FP8 scale
    min_unit: int = 16
    integers: IntegerScheme | None = None

    @property
    def unit(self) -> int:
        """A packed matrix's inputs can be divided among ranks only at multiples of this."""
        if self.blocks:
            return 64
        return math.gcd(64, *self.integers.group_sizes) if self.integers else self.min_unit


def as_quantization_config(file: str, content: dict[str, Any]) -> dict[str, Any]:
    """Of one of QUANTIZATION_FILES. Empty if it is some other tool's file of the same name."""
    if file == "hf_quant_config.json":
        return content
    method, key = ("gptq", "bits") if file == "quantize_config.json" else ("awq", "w_bit")
    return {"quant_method": method} | content if key in content else {}


def read_quantization(config: Any) -> Quantization:
    """Raises ValueError with what is unsupported."""
    if not isinstance(config, dict):
        raise ValueError("a quantization_config that is no JSON object")
    method = config.get(
        "quant_method", "modelopt" if "quantization" in config or "quant_algo" in config else None
    )
    try:
        if method in ("modelopt", "modelopt_fp4"):
            return _modelopt(config.get("quantization", config))
        if method == "compressed-tensors":
            return _compressed_tensors(config)
        if method == "awq":
            return Quantization(integers=_awq(config))
        if method == "gptq":
            return Quantization(integers=_gptq(config))
        if method == "mxfp4":
            return Quantization(min_unit=32)
        if method == "fp8":
            _require("fmt", config.get("fmt", "e4m3"), ("e4m3",))
            return Quantization(_blocks(config.get("weight_block_size")))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"a malformed {method} config ({type(error).__name__}: {error})") from None
    raise ValueError(
        f"quant_method {method!r}; it reads awq, compressed-tensors, fp8, gptq, modelopt and mxfp4"
    )


def _awq(config: dict[str, Any]) -> IntegerScheme:
    """The second name of each pair is that in AutoAWQ's own file."""
    for name in ("version", "format", "checkpoint_format"):
        _require(f"the AWQ {name}", str(config.get(name) or "gemm").lower(), ("gemm",))
    if config.get("backend") == "llm-awq":
        raise ValueError("the AWQ backend 'llm-awq'; it reads AutoAWQ's gemm layout")
    _require("AWQ with bits", config.get("bits", config.get("w_bit", 4)), (4,))
    size = _group_size(config.get("group_size", config.get("q_group_size", 128)))
    return IntegerScheme("awq", (size,), not config.get("zero_point", True))


def _gptq(config: dict[str, Any]) -> IntegerScheme:
    layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require("the GPTQ format", "marlin" if config.get("is_marlin_format") else layout, ("gptq", "gptq_v2"))
    if config.get("adapter"):
        raise ValueError("a GPTQ adapter")
    # GPTQModel's `dynamic` has other settings for the layers that match a pattern.
    overrides = [own for name, own in (config.get("dynamic") or {}).items() if not name.startswith("-:")]
    layers = [config, *(config | own for own in overrides)]
    for each in layers:
        _require("GPTQ with bits", each["bits"], INTEGER_BITS)
    sizes = tuple(_group_size(each.get("group_size", -1)) for each in layers)
    return IntegerScheme(layout, sizes, bool(config.get("sym", True)))


def _modelopt(config: dict[str, Any]) -> Quantization:
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    blocks: tuple[tuple[int, int], ...] = ()
    layers = config["quantized_layers"] if is_mixed else {"": config}
    for each in (each for name, each in layers.items() if not re.match(UNUSED_PARTS, name)):
        _require("quant_algo", algorithm := str(each.get("quant_algo")).upper(), _MODELOPT_ALGORITHMS)
        if "NVFP4" in algorithm:
            _require("group_size", each.get("group_size", 16), (16,))
        if algorithm in _MODELOPT_BLOCKS:
            blocks = ((128, 128),)
    return Quantization(blocks)


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    _require("format", config.get("format"), _COMPRESSED_FORMATS)
    for name in ("sparsity_config", "transform_config"):
        if config.get(name) and config[name].get("format") != "dense":
            raise ValueError(f"a {name}")
    blocks: tuple[tuple[int, int], ...] = ()
    integers = []
    for group in config["config_groups"].values():
        if not (weights := group.get("weights")):
            continue
        kind = (weights.get("num_bits"), weights.get("type"), weights.get("strategy"))
        _require("weights of the bits, type and strategy", kind, _COMPRESSED_WEIGHTS)
        if weights["type"] == "int":
            _require("integers in the format", group.get("format") or config["format"], ("pack-quantized",))
            integers.append(weights)
            continue
        _require("symmetric", weights.get("symmetric", True), (True,))
        if kind[0] == 4:
            _require("group_size", weights.get("group_size"), (16,))
        blocks += _blocks(weights.get("block_structure"))
    sizes = tuple(_group_size(each["group_size"] if each["strategy"] == "group" else -1) for each in integers)
    symmetric = any(each.get("symmetric", True) for each in integers)
    return Quantization(blocks, integers=IntegerScheme("pack-quantized", sizes, symmetric) if sizes else None)


def _group_size(size: Any) -> int:
    if size == -1:
        return WHOLE_ROW
    if isinstance(size, int) and 0 < size < 2**31 and size % 32 == 0:
        return size
    raise ValueError(f"group_size {size!r}; it reads multiples of 32, and -1 for whole rows")


def _blocks(size: Any) -> tuple[tuple[int, int], ...]:
    match size:
        case None:
            return ()
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0 and inputs % 64 == 0:
            return ((outputs, inputs),)
    raise ValueError(f"blocks of {size!r}; a block's inputs must be a multiple of 64")


def _require(name: str, value: object, known: tuple[object, ...] | list[Any]) -> None:
    if value not in known:
        raise ValueError(f"{name} {value!r}; it reads {', '.join(map(str, known))}")
