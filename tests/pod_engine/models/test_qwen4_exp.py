"""Qwen3.8-Flash-Next at its real size, on the meta device."""

from pathlib import Path

import pytest
import torch
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_kernels.reference.backend import ReferenceBackend
from pod_engine.loader import build_model
from pod_engine.models.attention import kv_shape
from pod_engine.models.ngram_tables import NgramConfig
from pod_engine.models.parts import Parts
from pod_engine.models.rope import rotation_table

REAL = {
    "vocab_size": 248320,
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "eos_token_id": 248044,
}


class MetaWeights(dict):
    def take(self, name, *shape):
        assert self[name].shape == shape, name
        return self.pop(name)


def test_the_real_config_asks_for_exactly_the_tensors_that_transformers_has():
    config = Qwen4ExpTextConfig(**REAL)
    with torch.device("meta"):
        weights = MetaWeights(Qwen4ExpForCausalLM(config).state_dict())
    assert sum(tensor.numel() for tensor in weights.values()) == pytest.approx(176.9e9, abs=0.05e9)
    checkpoint = Checkpoint("real", Path(), config.to_dict())
    parts = Parts(checkpoint, weights, ReferenceBackend(), torch.bfloat16, rotation_table(checkpoint, 256, 8))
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
