import shutil

import pytest
import torch

from kvrelay_core.errors import SetupError
from kvrelay_core.request import Failure
from support.checkpoints import copy_with, make_tiny, with_tensors
from support.engine import Driver, load

NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lack the tensor {NORM}"),
        (lambda tensors: tensors.update({"model.scale": torch.ones(1)}), "have the tensor model.scale"),
        (
            lambda tensors: tensors.update({NORM: torch.ones(3)}),
            r"shape \[3\], but config.json calls for \[72\]",
        ),
        (
            lambda tensors: tensors.update({NORM: torch.ones(72, dtype=torch.int8)}),
            "is I8, not F32 or BF16 or F16",
        ),
    ],
)
def test_a_missing_unexpected_or_misshapen_tensor_is_named(tiny, tmp_path, change, message):
    with pytest.raises(SetupError, match=message):
        load(with_tensors(tiny, tmp_path, change))


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_weight_file_is_named(tiny, tmp_path, keep):
    file = copy_with(tiny, tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"model\.safetensors is truncated or damaged"):
        load(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(make_tiny(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(SetupError, match=f"{shard.name} is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act must be 'silu' or 'gelu_pytorch_tanh', not 'gelu'"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta 1.0; it must be above 1"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 1e308}}, "factor must be a positive number"),
        ({"rope_parameters": 7}, "rope_parameters must be an object, not 7"),
        ({"rope_parameters": {"factor": -1}}, "rope_parameters.factor must be a positive number, not -1"),
        ({"num_key_value_heads": 4}, "num_key_value_heads 4; it must divide the 6 heads"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope type 'dynamic'; it has default, linear"),
        (
            {"rope_parameters": {"rope_type": "llama3", "factor": 8}},
            "llama3 rope without low_freq_factor",
        ),
        ({"hidden_size": "72"}, "hidden_size must be a positive whole number"),
    ],
)
def test_a_config_that_cannot_be_run_as_written_is_refused(tiny, tmp_path, change, message):
    with pytest.raises(SetupError, match=message):
        load(copy_with(tiny, tmp_path, **change))


@pytest.mark.parametrize(("tokens", "message"), [(15, "too small"), (2**40, "the available memory holds")])
def test_a_pool_that_cannot_work_is_refused(tiny, tokens, message):
    with pytest.raises(SetupError, match=f"--kv-cache-tokens.*{message}"):
        load(tiny, kv_cache_tokens=tokens)


def test_identity_follows_the_weights_and_not_their_files(tiny, tmp_path):
    identity = load(tiny).identity
    assert load(make_tiny(tmp_path / "sharded", dtype="bfloat16", shard_size="50KB")).identity == identity
    assert load(shutil.copytree(tiny, tmp_path / "moved"), kernels="reference").identity == identity
    nudged = with_tensors(tiny, tmp_path / "nudged", lambda tensors: tensors[NORM][-1].add_(1))
    assert load(nudged).identity.difference(identity).startswith("weights")


def test_nan_logits_fail_only_their_own_request(tiny, tmp_path):
    broken = with_tensors(tiny, tmp_path, lambda t: t["model.embed_tokens.weight"][7].fill_(torch.nan))
    driver, undisturbed = Driver.real(broken), Driver.real(tiny)
    driver.submit("bad", [5, 7, 9], n=2)
    driver.submit("good", [5, 6, 9], logit_bias={7: -100})
    driver.finish()
    assert driver.of_type("bad", Failure) == [Failure("the model's logits are NaN or infinite")]
    assert driver.tokens("good") == undisturbed.tokens(undisturbed.run([5, 6, 9], logit_bias={7: -100}))


def test_an_instruction_set_is_pinned_or_refused(tiny, monkeypatch):
    assert "native portable kernels" in load(tiny, isa="portable").description
    with pytest.raises(SetupError, match="--isa is for the native kernels"):
        load(tiny, isa="portable", kernels="reference")
    monkeypatch.setattr("pod_engine.loading.hardware.supported_isas", lambda: ["portable"])
    with pytest.raises(SetupError, match="can't run --isa avx2; it has portable"):
        load(tiny, isa="avx2")


def test_max_model_len_bounds_a_sequence_and_the_pool_must_hold_one(tiny, tmp_path, monkeypatch):
    assert [load(tiny, max_model_len=length).max_tokens for length in (2, 100)] == [2, 100]
    long = copy_with(tiny, tmp_path, max_position_embeddings=1 << 20)
    assert load(long, max_model_len=70001, kv_cache_tokens=None).max_tokens == 70001
    with pytest.raises(
        SetupError, match="4097 needs a KV pool of 4112 tokens, but --kv-cache-tokens is 4100"
    ):
        load(tiny, max_model_len=4097, kv_cache_tokens=4100)
    monkeypatch.setattr("kvrelay_core.machine.available_memory_bytes", lambda: 1 << 20)
    with pytest.raises(SetupError, match=r"--max-model-len 32768 needs .*, but the available memory holds"):
        load(tiny, max_model_len=32768, kv_cache_tokens=None)
