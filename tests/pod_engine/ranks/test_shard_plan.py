"""Each rank's shard of a model, with no other rank running."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.gpu.shapes import FLASH_NEXT, LLAMA_8B
from kvrelay_core.errors import SetupError
from pod_engine.loading.outline import outline
from pod_engine.models.weights.shard import Part, TensorShard, fingerprint, own_indexes
from pod_engine.ranks.shard_plan import ShardPlan
from support.meta import build_on_meta, checkpoint_of

FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize(
    ("settings", "size", "words"),
    [
        (LLAMA_8B, 3, "num_attention_heads of 32. .* are 1, 2, 4, 8, 16, 32$"),
        (FLASH_NEXT, 3, "linear_num_key_heads of 16. .* are 1, 2, 4, 8$"),
        (FLASH_NEXT | FP8_BLOCKS, 16, "moe_intermediate_size of 640 into parts of 64. .* are 1, 2, 4, 8$"),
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
        outline(checkpoint_of(settings), 0, size)


@given(st.integers(1, 8), st.integers(1, 6), st.integers(1, 3), st.integers(8, 99))
def test_the_ranks_hold_every_row_once_and_each_the_kv_heads_of_its_queries(size, kv_heads, group, width):
    assume(kv_heads * group % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0))
    plans = [ShardPlan(rank, size) for rank in range(size)]
    queries = [plan.heads("", kv_heads * group) for plan in plans]
    keys = [plan.shared_heads("", kv_heads) for plan in plans]
    widths = [plan.width("", width) for plan in plans]
    for shards in ([q * 2 + k * 3 for q, k in zip(queries, keys, strict=True)], [w + w for w in widths]):
        held = [
            row
            for shard in shards
            for start, stop, is_copy in shard.parts
            if not is_copy
            for row in range(start, stop)
        ]
        assert sorted(held) == list(range(shards[0].total))
    for own_queries, own_keys in zip(queries, keys, strict=True):
        assert torch.equal((own_indexes(own_queries) // group).unique(), own_indexes(own_keys))


@given(st.data(), st.lists(st.integers(2, 5), min_size=1, max_size=3), st.sampled_from([1, 2, 4, 8]))
def test_the_hashes_of_a_tensors_shards_add_up_to_its_own_and_any_swap_changes_it(data, shape, size):
    words = np.random.default_rng(0).permutation(125)[: np.prod(shape)].astype(f"i{size}").reshape(shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    at = data.draw(st.integers(1, shape[axis] - 1))
    shards = [
        TensorShard(shape[axis], parts)
        for parts in ([Part(0, at)], [Part(0, 1, True), Part(at, shape[axis])])
    ]
    hashes = (
        fingerprint("name", each.cut(words, axis), [*shape[:axis], each, *shape[axis + 1 :]])
        for each in shards
    )
    whole = fingerprint("name", words, shape)
    assert sum(hashes) % 2**64 == whole
    other = data.draw(st.integers(1, words.size - 1))
    words.flat[[0, other]] = words.flat[[other, 0]]
    assert fingerprint("name", words, shape) != whole


@pytest.mark.parametrize("size", [2, 8])
def test_a_rank_of_the_real_hybrid_model_takes_its_share_of_the_weights(size):
    settings = FLASH_NEXT | {"num_hidden_layers": 4, "layer_types": None, "ple_layer_ids": []}
    weights = build_on_meta(settings, size - 1, size).weights
    assert 1 <= weights.num_taken / weights.num_stored * size < 1.05
