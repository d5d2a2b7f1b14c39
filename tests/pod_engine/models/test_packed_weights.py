import dataclasses
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.rounding import round_weight
from kvrelay_kernels.weights import Matrix
from pod_engine.loading.outline import build_model, outline
from pod_engine.models.weights.packed import take_packed
from pod_engine.models.weights.quantized import QuantizedSafetensors
from pod_engine.models.weights.source import Safetensors
from support.checkpoints import copy_with, make_small, make_tiny, random_prompt, with_tensors
from support.engine import load
from support.oracle import assert_matches_transformers
from support.quantized import as_modelopt, integers, quantize
from support.sides import DEVICE_NAME

PROMPT, LAYERS, UP = random_prompt(60), r".*_proj|lm_head", "model.layers.0.mlp.up_proj"
MODELOPT = {
    "FP8": "FP8",
    "FP8_DYNAMIC": "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_BLOCK": "fp8_pb_wo",
    "NVFP4": "NVFP4",
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its sizes are no whole blocks, and it has biases."""
    sizes = {"hidden_size": 144, "intermediate_size": 272, "initializer_range": 0.1}
    return make_tiny(tmp_path_factory.mktemp("dense"), "qwen2", **sizes)


@pytest.fixture(scope="module")
def quantized(dense, tmp_path_factory):
    return {preset: quantize(dense, tmp_path_factory.mktemp(preset), {LAYERS: preset}) for preset in MODELOPT}


@pytest.mark.parametrize("preset", MODELOPT)
@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_a_packed_model_gives_the_tokens_of_the_librarys_dequantized_one(quantized, tmp_path, preset, layout):
    packed, twin = quantized[preset]
    folder = as_modelopt(packed, tmp_path, MODELOPT[preset]) if layout == "modelopt" else packed
    assert_matches_transformers(folder, PROMPT, 10, oracle_folder=twin)


def test_the_projections_of_one_product_may_differ_in_format(dense, tmp_path):
    presets = {r".*(q|gate)_proj": "NVFP4", r".*k_proj": "FP8", r".*down_proj": integers(-1)}
    packed, twin = quantize(dense, tmp_path, presets)
    assert_matches_transformers(packed, PROMPT, 4, oracle_folder=twin)


def test_modelopts_mixed_precision_passes_over_the_parts_that_never_run(quantized, tmp_path):
    packed, twin = quantized["FP8_BLOCK"]
    folder = as_modelopt(packed, tmp_path, "fp8_pb_wo")
    layers = {UP: {"quant_algo": "FP8_BLOCK_SCALES"}, "mtp.layers.0.mlp.experts": {"quant_algo": "W4A8_AWQ"}}
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(config))
    assert_matches_transformers(folder, PROMPT, 4, oracle_folder=twin)


def test_one_row_of_blocks_is_not_taken_for_a_scale_for_each_output(tmp_path):
    """in_proj_a has 2 outputs and 2 blocks of inputs."""
    sizes = {"hidden_size": 256, "linear_num_value_heads": 2, "initializer_range": 0.05}
    plain, name = (
        make_tiny(tmp_path / "plain", "qwen3_5_text", **sizes),
        "model.layers.0.linear_attn.in_proj_a",
    )
    packed, twin = quantize(plain, tmp_path, {r".*in_proj_[ab]": "FP8_BLOCK"})
    checkpoint = open_checkpoint(str(packed), weights=True)
    found = take_packed(Safetensors(checkpoint), checkpoint.quantization(), name, 2, 256).unpacked()
    torch.testing.assert_close(found, load_file(twin / "model.safetensors")[f"{name}.weight"])


def test_block_scales_under_the_name_of_transformers_own_fp8(quantized, tmp_path):
    def rename(tensors):
        tensors.update(
            {f"{name}_inv": tensors.pop(name) for name in list(tensors) if name.endswith("weight_scale")}
        )

    packed, twin = quantized["FP8_BLOCK"]
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    folder = with_tensors(
        copy_with(packed, tmp_path / "a", quantization_config=config), tmp_path / "b", rename
    )
    assert_matches_transformers(folder, PROMPT, 10, oracle_folder=twin, kernels="reference")


@pytest.mark.parametrize("kernels", ["native", "triton"])
def test_nvfp4_experts_beside_fp8_attention_and_an_fp8_table(tmp_path, kernels):
    def in_fp8(tensors, *, packed):
        for name in [name for name in tensors if ".shard_" in name]:
            codes = (100 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name] = codes if packed else 0.01 * codes.float()
            if packed:
                tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor(0.01)

    folder = make_small(tmp_path / "plain", "qwen4_exp_text", moe_intermediate_size=32)
    presets = {r".*experts\.\d+\.\w+": "NVFP4", r".*self_attn\.(indexer\.)?\w+_proj": "FP8_DYNAMIC"}
    packed, twin = (
        with_tensors(
            own,
            tmp_path / f"{own.name}-table",
            lambda tensors, own=own: in_fp8(tensors, packed=own.name == "packed"),
        )
        for own in quantize(folder, tmp_path, presets)
    )
    assert (
        json.loads((packed / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision"
    )
    device = DEVICE_NAME if kernels == "triton" else "cpu"
    assert_matches_transformers(
        packed, PROMPT[:9], 2, oracle_folder=twin, kernels=kernels, device=device, state_cache_mib=1
    )


@pytest.mark.parametrize("rounding", ["int8", "int4"])
def test_quantize_on_triton_gives_the_tokens_of_the_rounded_weights(tmp_path, rounding):
    def round_weights(tensors):
        for name, weight in tensors.items():
            if weight.ndim == 2:
                tensors[name] = (
                    round_weight(weight, FORMATS[rounding if "_proj" in name else "int8"])
                    .unpacked()
                    .contiguous()
                )

    plain = make_small(tmp_path / "plain", "llama", num_hidden_layers=1)
    twin = with_tensors(plain, tmp_path / "twin", round_weights)
    assert_matches_transformers(
        plain, PROMPT[:5], 2, oracle_folder=twin, kernels="triton", device=DEVICE_NAME, quantize=rounding
    )


def matrices(value):
    if isinstance(value, Matrix):
        yield value
    elif dataclasses.is_dataclass(value) or isinstance(value, list | tuple):
        for each in value if isinstance(value, list | tuple) else vars(value).values():
            yield from matrices(each)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4", "W4A16"])
def test_weights_stay_packed_in_memory(tmp_path, preset):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4}
    packed, _ = quantize(make_tiny(tmp_path / "plain", **sizes), tmp_path, {LAYERS: preset})
    checkpoint = open_checkpoint(str(packed), weights=True)
    model = build_model(
        checkpoint,
        replace(
            outline(checkpoint),
            weights=QuantizedSafetensors(checkpoint),
            backend=NativeBackend(1),
        ),
    )
    ratio = (
        sum(part.data.nbytes for matrix in matrices(model) for part in matrix.parts)
        / (packed / "model.safetensors").stat().st_size
    )
    print(f"{preset}: resident weights are {ratio:.3f} of the file")
    assert 0.95 < ratio < 1.2


def with_nan(tensors):
    tensors[f"{UP}.weight"].view(torch.uint8)[3, 3] = 0xFF


@pytest.mark.parametrize(
    ("preset", "change", "words"),
    [
        ("FP8", lambda own: own.pop(f"{UP}.weight_scale"), f"lack the tensor {UP}.weight_scale"),
        (
            "NVFP4",
            lambda own: own.pop(f"{UP}.weight_global_scale"),
            f"lack the tensor {UP}.weight_global_scale",
        ),
        ("NVFP4", lambda own: own[f"{UP}.weight_global_scale"].zero_(), "NaN or infinite"),
        (
            "FP8",
            lambda own: own.update({f"{UP}.weight_scale": torch.ones(7)}),
            r"the shape \[7\], which is no scale",
        ),
        ("FP8", lambda own: own.update({f"{UP}.weight_zero_point": torch.ones(1)}), "weight_zero_point"),
        ("FP8", with_nan, f"{UP}.weight in .* has a NaN"),
    ],
)
def test_a_missing_or_bad_scale_or_weight_is_named(quantized, tmp_path, preset, change, words):
    with pytest.raises(SetupError, match=words):
        load(with_tensors(quantized[preset][0], tmp_path, change))


def compressed(**weights):
    usual = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"a": {"weights": usual | weights}},
    }


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "malformed modelopt"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, r"blocks of \[32, 32\]"),
        (compressed() | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "a transform_config"),
        (compressed(type="int"), r"\(8, 'int', 'tensor'\)"),
        (compressed(symmetric=False), "symmetric False"),
        ("fp8", "no JSON object"),
        (None, "is F8_E4M3, not F32"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(quantized, tmp_path, config, words):
    with pytest.raises(SetupError, match=words):
        load(copy_with(quantized["FP8"][0], tmp_path, quantization_config=config))


def test_a_packed_checkpoint_is_not_quantized_again(quantized):
    with pytest.raises(SetupError, match="quantized already"):
        load(quantized["FP8"][0], quantize="int8")
