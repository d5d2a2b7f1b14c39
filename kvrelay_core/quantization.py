"""Reads how a checkpoint is quantized, and refuses the schemes that kvrelay can't run."""

import re
from dataclasses import dataclass
from typing import Any

# Of a checkpoint, however they are stored: the MTP head, and all that is not the text model.
UNUSED_PARTS = r"^(model\.)?(mtp|visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\."

_MODELOPT_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_MODELOPT_BLOCKS, "NVFP4", "W4A16_NVFP4")
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")
# Bits, type and strategy.
_COMPRESSED_WEIGHTS = [(8, "float", each) for each in ("tensor", "channel", "block")] + [
    (4, "float", "tensor_group")
]


@dataclass(frozen=True)
class Quantization:
    """Which tensors are packed, and how, shows in the weight files. Only a block's size doesn't always."""

    blocks: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that may share an FP8 scale
    min_unit: int = 16

    @property
    def unit(self) -> int:
        """A packed matrix's inputs can be divided among ranks only at multiples of this."""
        return 64 if self.blocks else self.min_unit


def read_quantization(config: Any) -> Quantization:
    """Of a quantization_config, or an hf_quant_config.json. Raises ValueError with what is unsupported."""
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
        if method == "mxfp4":
            return Quantization(min_unit=32)
        if method == "fp8":
            _require("fmt", config.get("fmt", "e4m3"), ("e4m3",))
            return Quantization(_blocks(config.get("weight_block_size")))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"a malformed {method} config ({type(error).__name__}: {error})") from None
    raise ValueError(f"quant_method {method!r}; it reads modelopt, compressed-tensors, fp8 and mxfp4")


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
    for weights in filter(None, (group.get("weights") for group in config["config_groups"].values())):
        kind = (weights.get("num_bits"), weights.get("type"), weights.get("strategy"))
        _require("weights of the bits, type and strategy", kind, _COMPRESSED_WEIGHTS)
        _require("symmetric", weights.get("symmetric", True), (True,))
        if kind[0] == 4:
            _require("group_size", weights.get("group_size"), (16,))
        blocks += _blocks(weights.get("block_structure"))
    return Quantization(blocks)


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
