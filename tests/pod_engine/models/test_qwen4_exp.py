"""Qwen3.8-Flash-Next at its real size, on the meta device."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, Qwen4ExpForCausalLM

from benchmarks.gpu.shapes import FLASH_NEXT
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_kernels.reference.backend import ReferenceBackend
from pod_engine.loading.rank_loader import build_model
from pod_engine.models.attention import kv_shape
from pod_engine.models.ngram_tables import NgramConfig
from pod_engine.models.parts import Parts
from pod_engine.models.rope import rotation_table


class MetaWeights(dict):
    def take(self, name, *shape):
        assert self[name].shape == shape, name
        return self.pop(name)


def test_the_real_config_asks_for_exactly_the_tensors_that_transformers_has():
    config = AutoConfig.for_model(**FLASH_NEXT)
    with torch.device("meta"):
        weights = MetaWeights(Qwen4ExpForCausalLM(config).state_dict())
    assert sum(tensor.numel() for tensor in weights.values()) == pytest.approx(176.9e9, abs=0.05e9)
    checkpoint = Checkpoint("real", Path(), config.to_dict())
    backend = ReferenceBackend()
    backend.device = SimpleNamespace(torch=torch.device("meta"))
    parts = Parts(checkpoint, weights, backend, torch.bfloat16, rotation_table(checkpoint, 256, 8))
    build_model(parts)

    assert NgramConfig.read(checkpoint) == NgramConfig([1], 3, 16, 2560, 248044)
    assert {
        name.removeprefix("model.layers.1.ple.ple_embedding."): [*t.shape] for name, t in weights.items()
    } == {
        "layer_multipliers": [3],
        "ngram_heads_vocab_sizes": [16],
        "ngram_heads_offsets": [16],
        "ngram_embedding.weight": [320_001_536, 160],
    }
    assert kv_shape(checkpoint, torch.bfloat16).slot_bytes == 24 * 1024 + 768
    delta_net, conv_inputs = 36 * 48 * 128 * 128, 36 * 3 * 10240 + 9 * 10240
    assert parts.state_width == delta_net + conv_inputs + 12 * 3 * 128
