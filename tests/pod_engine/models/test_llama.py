"""The models against transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay_kernels.native import _core
from pod_engine import sampler
from support.checkpoints import ENGLISH, copy_with, make_tiny, random_prompt
from support.engine import Driver

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


def scaled(rope):
    rope = {"rope_theta": 5000.0, "original_max_position_embeddings": 64} | rope
    return {"rope_parameters": rope, "max_position_embeddings": 256}


VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama-float16": ("llama", {"dtype": "float16", "num_key_value_heads": 6}),
    "llama3": ("llama", scaled(LLAMA3)),
    "llama-yarn": ("llama", scaled(YARN)),
    "llama-yarn-tuned": (
        "llama",
        scaled(YARN | {"beta_fast": 8, "attention_factor": 1.3, "truncate": False}),
    ),
    "llama-linear": ("llama", scaled({"rope_type": "linear", "factor": 4.0})),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", scaled(YARN | {"mscale": 1.0, "mscale_all_dim": 0.5})),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}


def assert_matches_transformers(folder, prompt, num_tokens, **settings):
    driver = Driver.real(folder, dtype="float32", **settings)
    job = driver.run(prompt, max_tokens=num_tokens, chunk=50, logprobs=3, prompt_logprobs=3)

    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    oracle.generation_config.eos_token_id = None
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=num_tokens, do_sample=False)
    assert driver.token_ids(job) == expected[0, len(prompt) :].tolist()

    with torch.no_grad():
        logprobs = oracle(expected).logits[0, :-1].log_softmax(-1)
    entries = driver.scores(job) + [token.logprobs for token in driver.tokens(job)]
    assert [entry.token_id for entry in entries] == expected[0, 1:].tolist()
    ours = torch.tensor([(entry.logprob, *entry.top_logprobs) for entry in entries])
    theirs = torch.cat([logprobs.gather(1, expected[0, 1:, None]), logprobs.topk(3).values], dim=1)
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_greedy_equals_transformers_on_each_family(tmp_path, variant, kernels):
    family, options = VARIANTS[variant]
    assert_matches_transformers(
        make_tiny(tmp_path, family, **options), random_prompt(150), 40, kernels=kernels
    )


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
def test_bfloat16_is_no_further_from_float32_than_transformers_own(
    smollm2, oracle_logprobs, isa, monkeypatch
):
    prompt, exact, theirs = oracle_logprobs
    slices, score = [], sampler.score

    def keep_logits(backend, logits, *rest):
        slices.append(logits.double())
        return score(backend, logits, *rest)

    monkeypatch.setattr(sampler, "score", keep_logits)
    monkeypatch.setattr(_core, "supported_isas", lambda: [isa])
    Driver.real(smollm2, dtype="bfloat16", threads=2).run(prompt, max_tokens=1, prompt_logprobs=0)

    def mean_kl(logprobs):
        return float((exact.exp() * (exact - logprobs)).sum(-1).mean())

    ours = mean_kl(torch.cat(slices).log_softmax(-1))
    print(f"mean KL from float32: kvrelay {ours:.6f}, transformers {mean_kl(theirs):.6f}")
    assert 0 < ours <= min(mean_kl(theirs), 0.001)
