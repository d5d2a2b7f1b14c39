"""AWQ, GPTQ and pack-quantized checkpoints, against their libraries' own dequantization."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.quantization import read_quantization
from pod_engine.models.weights.packed import take_packed
from pod_engine.models.weights.shard import own_indexes
from pod_engine.models.weights.source import Safetensors
from pod_engine.ranks.shard_plan import ShardPlan
from support.checkpoints import copy_with, make_small, make_tiny, random_prompt, with_tensors
from support.engine import Driver, load, pod_settings
from support.oracle import assert_matches_transformers, load_oracle
from support.quantized import as_awq, as_gptq, dequantize_integers, integers, quantize, with_act_order
from support.ranks import threaded_ranks
from support.sides import DEVICE_NAME

PROMPT, LAYERS, UP = random_prompt(30), r".*_proj", "model.layers.0.mlp.up_proj"
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 2,
    "head_dim": 64,
    "vocab_size": 344,
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Some of its layers have biases."""
    return make_tiny(
        tmp_path_factory.mktemp("dense"), "qwen2", dtype="float16", initializer_range=0.1, **SIZES
    )


@pytest.fixture(scope="module")
def asymmetric(dense, tmp_path_factory):
    return quantize(
        dense, tmp_path_factory.mktemp("asymmetric"), {f"{LAYERS}|lm_head": integers(symmetric=False)}
    )


def source(folder, rank=0):
    return Safetensors(Checkpoint("layer", folder, {"model_type": "llama"}), rank)


@pytest.mark.parametrize(
    ("name", "bits", "sym"),
    [("symmetric", 4, True), ("asymmetric_act_order", 4, False), ("eight_bits", 8, False)],
)
def test_layers_that_auto_gptq_packed_have_the_weights_that_it_multiplies_by(tmp_path, name, bits, sym):
    """auto-gptq 0.7.1 wrote the file. `expected` is a layer's output for the identity matrix, in float16."""
    path = shutil.copy(
        Path(__file__).with_name("auto_gptq_layers.safetensors"), tmp_path / "model.safetensors"
    )
    scheme = read_quantization({"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": sym})
    weight = take_packed(source(tmp_path), scheme, name, 32, 64)
    assert torch.equal(weight.unpacked().half(), load_file(path)[f"{name}.expected"])
    assert (weight.format.has_mins, weight.order is not None) == (not sym, "act_order" in name)


@settings(max_examples=40)
@given(
    size=st.sampled_from([32, 64, 96, 128, 256, 1024, -1]),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    layout=st.sampled_from(["awq", "pack-quantized"]),
    zero_point=st.booleans(),
    num_groups=st.integers(2, 3),
    divided=st.sampled_from(["outputs", "inputs"]),
    num_ranks=st.integers(1, 3),
)
def test_each_ranks_shard_of_any_words_equals_the_librarys(
    tmp_path_factory, size, scale_dtype, layout, zero_point, num_groups, divided, num_ranks
):
    torch.manual_seed(0)
    (inputs, num_groups), folder = (
        (200, 1) if size == -1 else (2 * size * num_groups, 2 * num_groups),
        tmp_path_factory.mktemp("layer"),
    )
    stored = {
        "a.qweight": torch.randint(-(2**31), 2**31, (inputs, 5), dtype=torch.int32),
        "a.scales": torch.randn(num_groups, 40).to(scale_dtype),
    }
    if zero_point:
        stored["a.qzeros"] = torch.randint(-(2**31), 2**31, (num_groups, 5), dtype=torch.int32)
    converted = AutoAWQConverter(zero_point=zero_point).process(dict(stored))
    arguments = integers(size, symmetric=not zero_point)
    expected = dequantize_integers({name[2:]: tensor for name, tensor in converted.items()}, arguments)
    save_file(stored if layout == "awq" else converted, folder / "model.safetensors")
    scheme = read_quantization(
        {"quant_method": "awq", "group_size": size, "zero_point": zero_point}
        if layout == "awq"
        else compressed(**arguments.model_dump())
    )

    def take(rank, count):
        plan, weights = ShardPlan(rank, count, scheme.unit), source(folder, rank)
        shape = (plan.vocabulary(40), inputs) if divided == "outputs" else (40, plan.width("", inputs))
        found = take_packed(weights, scheme, "a", *shape).unpacked()
        own = expected[own_indexes(shape[0])][:, own_indexes(shape[1])]
        torch.testing.assert_close(found, own, rtol=0, atol=1e-5 * (scale_dtype == torch.float32))
        return weights.finish()

    assert (sum(take(rank, num_ranks) for rank in range(num_ranks)) - take(0, 1)) % 2**64 == 0


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        (integers(32), None),
        (integers(-1, bits=8), None),
        (integers(64), {"group_size": 64, "sym": True}),
        (integers(-1, symmetric=False), {"group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"}),
        (integers(bits=8, symmetric=False), {"bits": 8, "group_size": 128, "sym": False}),
    ],
    ids=["W4A16", "W8A16 by channel", "GPTQ", "GPTQ v2 by channel", "GPTQ of 8 bits"],
)
def test_a_model_gives_the_tokens_of_its_dequantized_twin(dense, tmp_path, arguments, config):
    """v_proj is left as it is, beside the two others of its product."""
    packed, twin = quantize(dense, tmp_path, {r".*[^v]_proj": arguments})
    folder = as_gptq(packed, tmp_path, **config) if config else packed
    assert_matches_transformers(folder, PROMPT, 4, oracle_folder=twin)


def test_gptqmodels_layers_may_have_settings_of_their_own(dense, tmp_path):
    packed, twin = quantize(
        dense, tmp_path, {r".*[qk]_proj": integers(), r".*v_proj": integers(32, bits=8, symmetric=False)}
    )
    dynamic = {r"+:.*v_proj": {"bits": 8, "group_size": 32, "sym": False}, r"-:.*(mlp|o_proj).*": {}}
    folder = as_gptq(packed, tmp_path, group_size=128, sym=True, dynamic=dynamic)
    assert_matches_transformers(folder, PROMPT, 4, oracle_folder=twin)


@pytest.mark.parametrize("convert", [None, as_gptq, as_awq], ids=["pack-quantized", "GPTQ", "AWQ"])
def test_two_ranks_divide_groups_and_a_packed_head(asymmetric, tmp_path, convert):
    """Each has half of o_proj's one group, and the tokens divide inside a word."""
    packed, twin = asymmetric
    folder = convert(packed, tmp_path, group_size=128, sym=False) if convert else packed
    with threaded_ranks(folder, pod_settings(tensor_parallel=2, dtype="float32")) as ranks:
        assert_matches_transformers(folder, PROMPT, 4, oracle_folder=twin, ranks=ranks, tensor_parallel=2)


@pytest.mark.parametrize(
    ("kernels", "layout"), [("native", "gptq"), ("native", "pack-quantized"), ("triton", "gptq")]
)
def test_experts_and_attention_in_act_order(tmp_path, kernels, layout):
    sizes = {
        "hidden_size": 64,
        "head_dim": 32,
        "moe_intermediate_size": 64,
        "num_experts": 3,
        "num_hidden_layers": 1,
    }
    plain = make_small(tmp_path / "plain", "qwen3_moe", **sizes)
    packed, twin = with_act_order(
        *quantize(plain, tmp_path, {LAYERS: integers(32, symmetric=False)}), tmp_path, 32
    )
    folder = (
        as_gptq(packed, tmp_path, group_size=32, sym=False, desc_act=True) if layout == "gptq" else packed
    )
    device = DEVICE_NAME if kernels == "triton" else "cpu"
    assert_matches_transformers(folder, PROMPT[:5], 2, oracle_folder=twin, kernels=kernels, device=device)


def test_ranks_refuse_to_divide_inputs_that_are_in_act_order(asymmetric, tmp_path):
    folder, _ = with_act_order(*asymmetric, tmp_path, 128)
    with (
        threaded_ranks(folder, pod_settings(tensor_parallel=2)) as ranks,
        pytest.raises(SetupError, match=r"down_proj.weight_g_idx .* act order .* --tensor-parallel"),
    ):
        load(folder, ranks, tensor_parallel=2)


@pytest.mark.parametrize(
    ("convert", "file", "config", "weights_file"),
    [
        (
            as_gptq,
            "quantize_config.json",
            {"bits": 4, "group_size": 128, "sym": False},
            "gptq_model-4bit-128g",
        ),
        (
            as_awq,
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"},
            "model",
        ),
    ],
)
def test_an_older_checkpoint_says_it_in_a_file_of_its_own(
    asymmetric, tmp_path, convert, file, config, weights_file
):
    folder = copy_with(convert(asymmetric[0], tmp_path), tmp_path / "older", quantization_config=None)
    (folder / file).write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / f"{weights_file}.safetensors")
    assert_matches_transformers(folder, PROMPT, 2, oracle_folder=asymmetric[1])


def test_another_tools_file_of_the_same_name_means_nothing(dense, tmp_path):
    (copy_with(dense, tmp_path) / "quant_config.json").write_text('{"calibration": "minmax"}')
    assert open_checkpoint(str(tmp_path), weights=True).quantization() is None


@pytest.mark.parametrize(
    "arguments", [integers(), integers(32, symmetric=False), integers(-1, bits=8, symmetric=False)]
)
def test_by_default_a_float16_checkpoint_runs_in_bfloat16_and_stays_close(dense, tmp_path, arguments):
    packed, twin = quantize(dense, tmp_path, {LAYERS: arguments})
    assert "bfloat16" in load(packed).description
    driver = Driver.real(packed)
    ours = [entry.logprob for entry in driver.scores(driver.run(PROMPT, max_tokens=1, prompt_logprobs=0))]
    tokens = torch.tensor(PROMPT)
    theirs = load_oracle(twin)(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    assert 0 < (torch.tensor(ours) - theirs).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: own.pop(f"{UP}.qzeros"), f"lack the tensor {UP}.qzeros"),
        (lambda own: own.pop(f"{UP}.scales"), f"lack the tensor {UP}.scales"),
        (lambda own: own[f"{UP}.scales"][0, 3].fill_(torch.inf), "NaN or infinite"),
        (lambda own: own[f"{UP}.g_idx"][5].fill_(7), "g_idx .* does not make groups of 128"),
        (lambda own: own[f"{UP}.bias"][5].fill_(1), f"{UP}.bias, which config.json does not call for"),
        (
            lambda own: own.update({f"{UP}.qweight": own[f"{UP}.qweight"][:12]}),
            r"\[12, 384\], but .* \[16, 384\]",
        ),
        (lambda own: own.update({f"{UP}.qweight": own[f"{UP}.qweight"].float()}), "is F32, not I32"),
        (lambda own: own.update({f"{UP}.weight_shape": torch.tensor([384, 120])}), r"says \[384, 120\]"),
    ],
)
def test_a_missing_or_bad_tensor_is_named(asymmetric, tmp_path, change, words):
    folder = as_gptq(asymmetric[0], tmp_path, group_size=128, sym=False)
    with pytest.raises(SetupError, match=words):
        load(with_tensors(folder, tmp_path / "bad", change))


def compressed(format="pack-quantized", **weights):
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"a": {"weights": usual | weights}},
    }


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ version 'gemv'"),
        ({"quant_method": "awq", "format": "marlin"}, "AWQ format 'marlin'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 3}, "AWQ with bits 3"),
        ({"quant_method": "awq", "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq"}, "malformed gptq"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 2}}}, "GPTQ with bits 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "bitblas"}, "format 'bitblas'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "format 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora"}}, "adapter"),
        (compressed("naive-quantized"), "integers in the format 'naive-quantized'"),
        (compressed(num_bits=3), r"\(3, 'int', 'group'\)"),
        (compressed(group_size="128"), "group_size '128'"),
    ],
)
def test_other_layouts_are_refused_by_name(config, words):
    with pytest.raises(ValueError, match=words):
        read_quantization(config)
