"""Checkpoints that compressed-tensors has quantized, each with a twin that it has dequantized again."""

import json
import re

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

from support.checkpoints import copy_with, with_tensors


def quantize(folder, target, presets):
    """`presets` names a scheme of the library's for each pattern of layer names."""
    tensors, tree, layers = load_file(folder / "model.safetensors"), torch.nn.Module(), {}
    for name in (name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 2):
        if any(re.fullmatch(pattern, name) for pattern in presets):
            layers[name] = _add_linear(tree, name, tensors[f"{name}.weight"])
    groups = {
        preset: preset_name_to_scheme(preset, [f"re:{pattern}$"]) for pattern, preset in presets.items()
    }
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups))
    for layer in layers.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)

    def pack(own):
        for name in layers:
            del own[f"{name}.weight"]
        own.update({name: tensor.contiguous() for name, tensor in tree.state_dict().items()})

    packed = with_tensors(folder, target / "packed", pack)
    compressor.update_config(packed)
    floats = {f"{name}.weight": _dequantized(layer).contiguous() for name, layer in layers.items()}
    return packed, with_tensors(folder, target / "twin", lambda own: own.update(floats))


def as_modelopt(packed, target, algorithm):
    """The same numbers, under ModelOpt's names and shapes and with its file."""

    def rename(tensors):
        for name in list(tensors):
            layer, _, kind = name.rpartition(".")
            if kind == "weight_packed":
                tensors[f"{layer}.weight"] = tensors.pop(name)
            elif kind == "weight_global_scale":
                tensors[f"{layer}.weight_scale_2"] = 1 / tensors.pop(name)[0]
            elif kind == "weight_scale" and algorithm != "NVFP4":
                scale = tensors[name]
                tensors[name] = (
                    scale[:, None, :, None].contiguous() if algorithm == "fp8_pb_wo" else scale.squeeze()
                )
            if layer.endswith("k_proj") and kind == "weight_scale":
                tensors[f"{layer}.k_scale"] = torch.tensor(1.0)
                tensors[layer.replace("k_proj", "kv_scale")] = torch.tensor(1.0)

    folder = with_tensors(
        copy_with(packed, target / "bare", quantization_config=None), target / "modelopt", rename
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    return folder


def _add_linear(tree, name, weight):
    *path, last = name.split(".")
    for step in path:
        if not hasattr(tree, step):
            tree.add_module(step, torch.nn.Module())
        tree = getattr(tree, step)
    tree.add_module(last, layer := torch.nn.Linear(*weight.shape[::-1], bias=False))
    layer.weight.data = weight.clone()
    return layer


def _calibrate(layer):
    """From each block's largest weight. Rows and blocks get unlike scales first, so that a mix-up shows."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    weight *= torch.linspace(0.5, 1.5, len(weight))[:, None] * torch.linspace(1.5, 0.5, weight.shape[1])
    usual = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "tensor_group": (1, 16)}
    block = tuple(arguments.block_structure or usual[arguments.strategy])
    peaks, whole = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0], None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    layer.weight_scale.data = (
        calculate_qparams(-peaks, peaks, arguments, whole)[0].view_as(layer.weight_scale).float()
    )
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(1)


def _dequantized(layer):
    """In float32. The library's own `decompress` would round NVFP4 to bfloat16."""
    codes, whole = getattr(layer, "weight_packed", None), getattr(layer, "weight_global_scale", None)
    values = (
        layer.weight
        if codes is None
        else unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    )
    arguments = layer.quantization_scheme.weights
    return dequantize(
        values, layer.weight_scale.float(), args=arguments, global_scale=whole, dtype=torch.float32
    ).detach()
