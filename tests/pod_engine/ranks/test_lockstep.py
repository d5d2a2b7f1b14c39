"""A model over several ranks, against transformers and against itself."""

import contextlib

import pytest
import torch

from kvrelay_core.errors import SetupError
from kvrelay_core.request import Failure
from support.checkpoints import EOS, make_tiny, random_prompt, with_tensors
from support.engine import Driver, load, pod_settings
from support.oracle import assert_matches_transformers
from support.quantized import quantize
from support.ranks import threaded_ranks
from support.tables import row_ids

PROMPT = random_prompt(70)
FOUR_WAYS = {"num_attention_heads": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}


@contextlib.contextmanager
def ranked(folder, size, **settings):
    """Yields the arguments for `load`."""
    settings["tensor_parallel"] = size
    with threaded_ranks(folder, pod_settings(**settings)) as ranks:
        yield settings | {"ranks": ranks}


def assert_ranks_match_transformers(folder, size, oracle_folder=None, **settings):
    with ranked(folder, size, dtype="float32", **settings) as arguments:
        del arguments["dtype"]
        assert_matches_transformers(folder, PROMPT, 8, oracle_folder=oracle_folder, **arguments)


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", 2, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", 3, {"num_key_value_heads": 1}),
        ("qwen2", 6, {}),
        ("qwen3", 2, {"head_dim": 16}),
        ("qwen3_moe", 2, {"mlp_only_layers": [0]}),
        ("qwen3_5_text", 2, {"multimodal": True}),
        ("qwen4_exp_text", 4, FOUR_WAYS),
    ],
)
def test_every_family_gives_the_tokens_of_transformers(tmp_path, family, size, options):
    assert_ranks_match_transformers(make_tiny(tmp_path, family, **options), size)


def test_the_reference_kernels_do_too(hybrid):
    assert_ranks_match_transformers(hybrid, 2, kernels="reference")


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
def test_packed_weights_are_cut_with_their_scales(tmp_path, preset):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 6, "head_dim": 64}
    plain = make_tiny(tmp_path / "plain", "qwen3", initializer_range=0.1, **sizes)
    packed, twin = quantize(plain, tmp_path, {r"model\.layers.*|lm_head": preset})
    assert_ranks_match_transformers(packed, 2, twin)


def test_at_one_size_the_bits_depend_on_no_batch_chunk_or_fork(tmp_path):
    folder, params = (
        make_tiny(tmp_path, "qwen4_exp_text", **FOUR_WAYS),
        {"logprobs": 2, "temperature": 1, "n": 2},
    )
    answers = []
    for chunk, crowd in ((0, 0), (7, 3)):
        with ranked(folder, 4) as arguments:
            driver = Driver.real(folder, **arguments)
            for seed in range(crowd):
                driver.submit(f"other {seed}", random_prompt(9 + seed, seed + 1), chunk=chunk, max_tokens=20)
            job = driver.run(PROMPT, chunk=chunk, **params)
            answers.append([token.logprobs for choice in (0, 1) for token in driver.tokens(job, choice)])
    assert answers[0] == answers[1]
    assert len(answers[0]) == 16


def test_a_pods_identity_is_the_same_at_any_size_and_follows_every_ranks_weights(hybrid, tmp_path):
    def nudge(tensors):
        tensors["model.layers.3.self_attn.o_proj.weight"][0, -1] += 1e-3

    identities = []
    for folder in (hybrid, with_tensors(hybrid, tmp_path, nudge)):
        with ranked(folder, 2) as arguments:
            identities.append(load(folder, **arguments).identity)
    assert identities[0] == load(hybrid).identity
    assert identities[1].difference(identities[0]).startswith("weights")


def test_a_fault_in_another_ranks_slice_is_reported_by_rank_0(tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"].view(torch.uint8)[-1, 0] = 0x7F

    packed, _ = quantize(make_tiny(tmp_path / "plain", head_dim=16), tmp_path, {r".*\.mlp\..*": "FP8"})
    folder = with_tensors(packed, tmp_path / "spoilt", spoil)
    with (
        ranked(folder, 2) as arguments,
        pytest.raises(SetupError, match=r"rank 1: the tensor .*up_proj.* NaN"),
    ):
        load(folder, **arguments)


def test_one_lane_serves_all_ranks_and_a_bad_row_fails_only_its_request(hybrid, tmp_path):
    table = load(hybrid).runner.context.side_input.lane.tables[0]
    ids = row_ids(table, (5, 5, 6), EOS)
    row = min(set(ids[2]) - {*ids[0], *ids[1]})
    shard = f"model.layers.1.ple.ple_embedding.ngram_embedding.shard_{row // 192}.weight"
    folder = with_tensors(hybrid, tmp_path, lambda tensors: tensors[shard][row % 192].fill_(torch.inf))
    with ranked(folder, 2) as arguments:
        driver = Driver.real(folder, **arguments)
        assert f"row {row} of" in driver.of_type(driver.run((5, 5, 6)), Failure)[0].message
        assert len(driver.token_ids(driver.run((5, 5), max_tokens=1))) == 1
        assert driver.runner.context.side_input.lane.counters()["requests"] == len(driver.forwards)
