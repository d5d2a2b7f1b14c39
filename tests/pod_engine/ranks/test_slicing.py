"""Each rank's slice of a model, with no other rank running."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoConfig, Qwen4ExpForCausalLM

from benchmarks.gpu.shapes import FLASH_NEXT, LLAMA_8B
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.reference.backend import ReferenceBackend
from pod_engine.loading.rank_loader import build_model
from pod_engine.models.cut import Cut, fingerprint
from pod_engine.models.parts import Parts
from pod_engine.models.rope import rotation_table
from pod_engine.ranks.slicing import Slice

FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def checkpoint(settings):
    return Checkpoint("real", Path("/nowhere"), AutoConfig.for_model(**settings).to_dict())


@pytest.mark.parametrize(
    ("settings", "size", "words"),
    [
        (LLAMA_8B, 3, "num_attention_heads of 32. .* are 1, 2, 4, 8, 16, 32$"),
        (FLASH_NEXT, 3, "linear_num_key_heads of 16. .* are 1, 2, 4, 8$"),
        (FLASH_NEXT | FP8_BLOCKS, 16, "num_attention_heads of 24. .* are 1, 2, 4, 8$"),
        (
            LLAMA_8B | {"num_key_value_heads": 4, "num_attention_heads": 12, "hidden_size": 96},
            6,
            "no multiple",
        ),
        (LLAMA_8B | FP8_BLOCKS | {"intermediate_size": 128}, 4, "into parts of 64. .* are 1, 2$"),
        (LLAMA_8B | FP8_BLOCKS | {"head_dim": 16}, 16, "inputs that share a scale. .* are 1, 2, 4, 8$"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(settings, size, words):
    with pytest.raises(SetupError, match=f"--tensor-parallel {size} does not divide .*{words}"):
        Slice(checkpoint(settings), 0, size).check()


@given(st.integers(1, 8), st.integers(1, 6), st.integers(1, 3), st.integers(8, 99))
def test_the_ranks_hold_every_row_once_and_each_the_kv_heads_of_its_queries(size, kv_heads, group, width):
    sizes = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": 2}
    config = LLAMA_8B | sizes | {"intermediate_size": width, "vocab_size": width + 1}
    slices = [Slice(Checkpoint("", Path("/nowhere"), config), rank, size) for rank in range(size)]
    assume(not slices[0]._misfit())
    for layer in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj", "lm_head"):
        if cuts := [cut for each in slices if (cut := each.cut(f"model.layers.0.{layer}.weight"))]:
            held = torch.cat([cut.indexes() for cut in cuts if not cut.is_copy])
            assert held.tolist() == list(range(cuts[0].total))
        assert bool(cuts) == (size > 1)
    for each in slices[: size * (size > 1)]:
        queries = each.cut("model.layers.0.self_attn.q_proj.weight").indexes() // 2
        assert set((queries // group).tolist()) == set(each.kv_heads)


@given(st.data(), st.lists(st.integers(2, 5), min_size=1, max_size=3), st.sampled_from([1, 2, 4, 8]))
def test_the_hashes_of_a_tensors_slices_add_up_to_its_own_and_any_swap_changes_it(data, shape, size):
    words = np.random.default_rng(0).permutation(125)[: np.prod(shape)].astype(f"i{size}").reshape(shape)
    axis = data.draw(st.integers(-1, len(shape) - 1))
    at = data.draw(st.integers(1, shape[axis] - 1))
    cuts = [Cut(axis, shape[axis], (part,)) for part in (range(at), range(at, shape[axis]))]
    whole = fingerprint("name", words, shape, None)
    assert sum(fingerprint("name", cut.apply(words), shape, cut) for cut in cuts) % 2**64 == whole
    other = data.draw(st.integers(1, words.size - 1))
    words.flat[[0, other]] = words.flat[[other, 0]]
    assert fingerprint("name", words, shape, None) != whole


@pytest.mark.parametrize("size", [2, 8])
def test_a_rank_of_the_real_hybrid_model_takes_its_share_of_the_weights(size):
    config = checkpoint(FLASH_NEXT | {"num_hidden_layers": 4, "layer_types": None, "ple_layer_ids": []})
    with torch.device("meta"):
        tensors = Qwen4ExpForCausalLM(AutoConfig.for_model(**config.config)).state_dict()
    own, taken = Slice(config, size - 1, size), []

    class MetaWeights(dict):
        def take(self, name, *shape):
            expected = list(self[name].shape)
            if cut := own.cut(name):
                assert expected[cut.axis] == cut.total, name
                expected[cut.axis] = len(cut.indexes())
            assert list(shape) == expected, name
            taken.append(torch.empty(shape, device="meta"))
            return taken[-1]

    backend = ReferenceBackend()
    backend.device = SimpleNamespace(torch=torch.device("meta"))
    build_model(
        Parts(own.checkpoint, MetaWeights(tensors), backend, torch.bfloat16, rotation_table(config, 256, 8))
    )
    share = sum(map(torch.numel, taken)) / sum(map(torch.numel, tensors.values()))
    assert 1 <= share * size < 1.05
