"""Rope scalings, ways of storing a checkpoint, and SmolLM2. tests/test_families.py has every family."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay_kernels.native import _core
from pod_engine.sampling import sampler
from support.checkpoints import ENGLISH, EOS, copy_with, make_tiny, random_prompt, with_tensors
from support.engine import Driver
from support.oracle import assert_matches_transformers

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.4, 2.0, 2.5, 3.0], "long_factor": [9.0] * 6}
YARN = {"rope_type": "yarn", "factor": 4.0}


def scaled(rope):
    rope = {"rope_theta": 5000.0, "original_max_position_embeddings": 64} | rope
    return {"rope_parameters": rope, "max_position_embeddings": 256}


VARIANTS = {
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-float16": ("llama", {"dtype": "float16", "num_key_value_heads": 6}),
    "llama3": ("llama", scaled(LLAMA3)),
    "llama-yarn": ("llama", scaled(YARN)),
    "llama-yarn-tuned": (
        "llama",
        scaled(YARN | {"beta_fast": 8, "attention_factor": 1.3, "truncate": False}),
    ),
    "llama-longrope-short": (
        "llama",
        scaled(LONGROPE | {"original_max_position_embeddings": 256, "factor": 2.0}),
    ),
    "llama-linear": ("llama", scaled({"rope_type": "linear", "factor": 4.0})),
    "qwen2-yarn": ("qwen2", scaled(YARN | {"mscale": 1.0, "mscale_all_dim": 0.5})),
    "qwen4_exp": ("qwen4_exp_text", {}),
    "qwen4_exp-bfloat16": ("qwen4_exp_text", {"dtype": "bfloat16", "output_gate_type": None, "hc_count": 3}),
    "qwen4_exp-two-tables": (
        "qwen4_exp_text",
        {
            "dtype": "float16",
            "ple_layer_ids": [1, 3],
            "ngram_size": 4,
            "heads_per_ngram": 2,
            "ple_embed_dim": 60,
        },
    ),
    "qwen4_exp-no-table": ("qwen4_exp_text", {"ple_layer_ids": [], "norm_topk_prob": False}),
}
# EOS cuts n-grams short.
PROMPT = (*random_prompt(49), EOS, 7, EOS, EOS, *random_prompt(97, seed=1))


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_greedy_equals_transformers(tmp_path, variant, kernels):
    family, options = VARIANTS[variant]
    assert_matches_transformers(make_tiny(tmp_path, family, **options), PROMPT, 40, kernels=kernels)


@pytest.mark.parametrize("layer_name", ["full_attention", "qwen_sparse_attention"])
def test_fused_experts_other_layer_names_and_an_mtp_head_load_alike(hybrid, tmp_path, layer_name):
    def fuse(tensors):
        for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
                for name in ("gate", "up", "down")
            )
            tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}
        tensors["mtp.fc.weight"] = torch.ones(1)

    fused = with_tensors(hybrid, tmp_path / "fused", fuse)
    renamed = copy_with(fused, tmp_path / "renamed", layer_types=["linear_attention"] * 3 + [layer_name])
    assert_matches_transformers(renamed, PROMPT, 10, oracle_folder=hybrid)


def test_rope_settings_are_read_from_the_keys_of_transformers_4(tmp_path):
    new = make_tiny(tmp_path / "new", **scaled(YARN))
    old = copy_with(new, tmp_path / "old", rope_theta=5000.0)
    config = json.loads((old / "config.json").read_text())
    del config["rope_parameters"]
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    (old / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(old, random_prompt(150), 10)


@pytest.mark.parametrize("text", [ENGLISH, "def fibonacci(n):"], ids=["english", "code"])
def test_float32_greedy_equals_transformers_on_smollm2(smollm2, text):
    assert_matches_transformers(smollm2, AutoTokenizer.from_pretrained(smollm2).encode(text), 48, threads=2)


@pytest.fixture(scope="module")
def oracle_logprobs(smollm2):
    prompt = AutoTokenizer.from_pretrained(smollm2).encode(ENGLISH)
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(smollm2, dtype=d) for d in ("float32", "bfloat16"))
        return prompt, *(
            model(torch.tensor([prompt])).logits[0, :-1].double().log_softmax(-1) for model in models
        )


@pytest.mark.parametrize("isa", _core.supported_isas())
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_predictions_stay_near_those_of_transformers_in_float32(
    smollm2, oracle_logprobs, isa, quantize, monkeypatch
):
    prompt, exact, theirs = oracle_logprobs
    slices, score = [], sampler.score

    def keep_logits(backend, logits, *rest):
        slices.append(logits.double())
        return score(backend, logits, *rest)

    monkeypatch.setattr(sampler, "score", keep_logits)
    driver = Driver.real(smollm2, dtype="bfloat16", threads=2, isa=isa, quantize=quantize)
    driver.run(prompt, max_tokens=1, prompt_logprobs=0)

    def mean_kl(logprobs):
        return float((exact.exp() * (exact - logprobs)).sum(-1).mean())

    ours = mean_kl(torch.cat(slices).log_softmax(-1))
    print(f"mean KL from float32: kvrelay {ours:.6f}, transformers in bfloat16 {mean_kl(theirs):.6f}")
    assert 0.0003 < ours < 0.005 if quantize == "int8" else 0 < ours <= min(mean_kl(theirs), 0.001)
