"""Qwen3.8-Flash-Next at its real size, on the meta device."""

import pytest

from benchmarks.gpu.shapes import FLASH_NEXT
from pod_engine.cache.spec import KVSpec
from pod_engine.models.weights.ngram_tables import NgramConfig
from support.meta import build_on_meta


def test_the_real_config_asks_for_exactly_the_tensors_that_transformers_has():
    build = build_on_meta(FLASH_NEXT)
    assert build.weights.num_stored == pytest.approx(176.9e9, abs=0.05e9)
    assert build.side_input.ngrams == NgramConfig([1], 3, 16, 2560, 248044)
    assert {
        name.removeprefix("model.layers.1.ple.ple_embedding."): [*tensor.shape]
        for name, tensor in build.weights.untaken.items()
    } == {
        "layer_multipliers": [3],
        "ngram_heads_vocab_sizes": [16],
        "ngram_heads_offsets": [16],
        "ngram_embedding.weight": [320_001_536, 160],
    }
    assert build.cache.paged == {KVSpec(2, 256, entry_dim=128, entry_tokens=4): 12}
    delta_net, conv_inputs = 36 * 48 * 128 * 128, 36 * 3 * 10240 + 9 * 10240
    assert build.cache.state_width == delta_net + conv_inputs + 12 * 3 * 128
