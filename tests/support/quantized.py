"""Checkpoints that compressed-tensors has quantized, each with a twin that it has dequantized again."""

import json
import re

import torch
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

from support.checkpoints import copy_with, with_tensors


def integers(group_size=128, *, bits=4, symmetric=True):
    """In place of a preset's name. A size of -1 is a whole row."""
    groups = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    return QuantizationArgs(num_bits=bits, type="int", symmetric=symmetric, **groups)


def quantize(folder, target, presets):
    """`presets` names a scheme of the library's for each pattern of layer names."""
    tensors, tree, layers = load_file(folder / "model.safetensors"), torch.nn.Module(), {}
    for name in (name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 2):
        if any(re.fullmatch(pattern, name) for pattern in presets):
            layers[name] = _add_linear(tree, name, tensors[f"{name}.weight"])
    groups = {
        f"group_{index}": preset_name_to_scheme(preset, [f"re:{pattern}$"])
        if isinstance(preset, str)
        else QuantizationScheme(targets=[f"re:{pattern}$"], weights=preset)
        for index, (pattern, preset) in enumerate(presets.items())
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


def dequantize_integers(tensors, arguments):
    """One layer's, in float32."""
    tensors = {**tensors, "weight_scale": tensors["weight_scale"].float()}
    return PackedQuantizationCompressor.decompress(
        tensors, QuantizationScheme(targets=[], weights=arguments)
    )["weight"]


def with_act_order(packed, twin, target, group_size):
    """Shuffles each 4-bit layer's inputs, in both. Layers of one input differ in order, which is legal."""
    orders, random = {}, torch.Generator().manual_seed(0)

    def shuffle_codes(tensors):
        for layer in _layers(tensors):
            codes = unpack_from_int32(tensors[f"{layer}.weight_packed"], 4, tensors[f"{layer}.weight_shape"])
            orders[layer] = order = torch.randperm(codes.shape[1], generator=random)
            tensors[f"{layer}.weight_packed"] = pack_to_int32(codes[:, order], 4)
            tensors[f"{layer}.weight_g_idx"] = (order // group_size).int()

    def shuffle_floats(tensors):
        for layer, order in orders.items():
            tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"][:, order].contiguous()

    return with_tensors(packed, target / "ordered", shuffle_codes), with_tensors(
        twin, target / "ordered twin", shuffle_floats
    )


def as_gptq(packed, target, **config):
    """The same numbers, as AutoGPTQ saves them: with a bias for every layer, and always with zero points."""
    config = {"quant_method": "gptq", "bits": 4} | config

    def rename(tensors):
        for layer in _layers(tensors):
            own = _pop_layer(tensors, layer)
            outputs, inputs = own["weight_shape"].tolist()
            bits = 32 * own["weight_packed"].shape[1] // inputs
            middles = pack_to_int32(
                torch.zeros_like(own["weight_scale"], dtype=torch.int8), bits, packed_dim=0
            )
            ones = 0 if config.get("checkpoint_format") == "gptq_v2" else {4: 0x11111111, 8: 0x01010101}[bits]
            tensors[f"{layer}.qweight"] = own["weight_packed"].T.contiguous()
            tensors[f"{layer}.qzeros"] = own.get("weight_zero_point", middles).T.contiguous() - ones
            tensors[f"{layer}.scales"] = own["weight_scale"].T.contiguous()
            plain = torch.arange(inputs, dtype=torch.int32) * own["weight_scale"].shape[1] // inputs
            tensors[f"{layer}.g_idx"] = own.get("weight_g_idx", plain)
            tensors.setdefault(f"{layer}.bias", torch.zeros(outputs, dtype=torch.float16))

    return with_tensors(
        copy_with(packed, target / "bare", quantization_config=config), target / "gptq", rename
    )


def as_awq(packed, target, **config):
    """The same numbers in AutoAWQ's gemm layout, and the library's converter must get them back from it."""

    def in_words(codes):
        evens_first = codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
        return pack_to_int32(evens_first.contiguous(), 4)

    def rename(tensors):
        before = dict(tensors)
        for layer in _layers(tensors):
            own = _pop_layer(tensors, layer)
            zeros = unpack_from_int32(own["weight_zero_point"], 4, own["weight_scale"].shape, packed_dim=0)
            tensors[f"{layer}.qweight"] = in_words(
                unpack_from_int32(own["weight_packed"], 4, own["weight_shape"])
            )
            tensors[f"{layer}.qzeros"] = in_words(zeros)
            tensors[f"{layer}.scales"] = own["weight_scale"].T.contiguous()
        torch.testing.assert_close(AutoAWQConverter(ignore=()).process(dict(tensors)), before, rtol=0, atol=0)

    config = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm"} | config
    return with_tensors(
        copy_with(packed, target / "bare", quantization_config=config), target / "awq", rename
    )


def _layers(tensors):
    return [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]


def _pop_layer(tensors, layer):
    names = [name for name in tensors if name.startswith(f"{layer}.weight_")]
    return {name.removeprefix(f"{layer}."): tensors.pop(name) for name in names}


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
    block = tuple(arguments.block_structure or usual.get(arguments.strategy, (1, arguments.group_size)))
    if arguments.type == "int":
        highest, lowest = (
            sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1)
        )
        scales, layer.weight_zero_point.data = calculate_qparams(lowest, highest, arguments)
        layer.weight_scale.data = scales.to(weight.dtype)
        return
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
    if layer.quantization_scheme.weights.type == "int":
        return dequantize_integers(layer.state_dict(), layer.quantization_scheme.weights)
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
