"""GGUF files as older converters wrote them, and files that are wrong."""

import functools
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.formats import FORMATS
from pod_engine.loading.outline import build_model, outline
from pod_engine.loading.sources import open_weights, read_config
from pod_engine.models.weights import gguf_rows
from support.engine import load
from support.gguf_models import (
    answer_of,
    assert_same_answers,
    dequantized,
    make_converted,
    quantized,
    rewritten,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return functools.cache(lambda shape: make_converted(tmp_path_factory.mktemp("gguf"), shape)[1])


def changed(path, folder, keys=None, tensors=None):
    """Keys go without the architecture's name. None removes a key or a tensor."""

    def change(old_keys, old_tensors):
        prefix = old_keys["general.architecture"] + "."
        old_keys |= {
            key if key.startswith("general.") else prefix + key: new for key, new in (keys or {}).items()
        }
        old_tensors |= {
            name: new and (np.ones(new, np.float32), "F32") for name, new in (tensors or {}).items()
        }
        for entries in (old_keys, old_tensors):
            for name in [name for name, value in entries.items() if value is None]:
                del entries[name]

    return rewritten(path, folder / "changed.gguf", change)


LATER_KEYS = dict.fromkeys(
    ["vocab_size", "attention.key_length", "attention.value_length", "rope.dimension_count"]
)


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        (
            "mistral",
            LATER_KEYS | {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 2.0},
        ),
        ("granite", LATER_KEYS | {"rope.freq_base": None}),
        (
            "granite",
            {
                "expert_shared_feed_forward_length": 256,
                "attention.head_count": [4, 4],
                "attention.head_count_kv": [2, 2],
                "feed_forward_length": [256, 256],
            },
        ),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 0.878}),
        ("gemma3_text", {"rope.freq_base_swa": None}),
        ("qwen3_next", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
    ],
)
def test_the_keys_of_other_converters_give_the_same_model(converted, tmp_path, shape, keys):
    assert_same_answers(load(changed(converted(shape), tmp_path, keys)), load(converted(shape)))


def test_an_older_qwen3_next_has_its_projections_as_the_checkpoint_does(converted, tmp_path):
    path = converted("qwen3_next")
    stored = load_file(path.parent / "plain/model.safetensors")[
        "model.layers.0.linear_attn.in_proj_qkvz.weight"
    ]

    def change(_, tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        tensors["blk.0.ssm_in.weight"] = stored.numpy(), "F32"

    assert_same_answers(load(rewritten(path, tmp_path / "older.gguf", change)), load(path))


def test_only_gemma_3_27b_scales_its_scores_by_another_width_than_its_heads(converted, tmp_path):
    configs = [
        read_config(open_checkpoint(str(path), weights=False))
        for path in (
            converted("gemma3_text"),
            changed(converted("gemma3_text"), tmp_path, {"block_count": 62}),
        )
    ]
    assert [config.query_pre_attn_scalar for config in configs] == [32, 256 // 4]


@pytest.mark.parametrize(
    ("shape", "keys", "tensors", "message"),
    [
        (
            "llama",
            {"general.architecture": "mamba"},
            {},
            "the architecture 'mamba'; kvrelay runs deepseek2, gemma3,",
        ),
        (
            "llama",
            {"expert_count": 8, "expert_used_count": 2},
            {},
            "llama.expert_count must be 0 for kvrelay, not 8",
        ),
        ("llama", {"rope.scaling.type": "ntk"}, {}, "llama.rope.scaling.type must be 'none' or "),
        ("llama", {"rope.scaling.factor": -2.0}, {}, "llama.rope.scaling.factor must be a positive number"),
        ("llama", {"attention.causal": False}, {}, "llama.attention.causal must be True"),
        ("llama", {"attention.value_length": 32}, {}, "llama.attention.value_length must be 64"),
        ("llama", {"rope.dimension_count": 32}, {}, "llama.rope.dimension_count's share of a head must be 1"),
        ("llama", {"context_length": None}, {}, "llama.context_length is missing"),
        ("llama", {"feed_forward_length": "wide"}, {}, "llama.feed_forward_length must be a positive whole"),
        ("llama", {"attention.head_count_kv": 3}, {}, "not support llama.attention.head_count_kv 3; it must"),
        ("llama", {"block_count": 2**30}, {}, "llama.block_count must be the number of the file's layers"),
        ("llama", {"block_count": 1}, {}, "the tensor blk.1.attn_k.weight and 8 more, which its keys do not"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ("llama", {}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ("llama", {}, {"blk.0.attn_q_norm.weight": [64]}, "has the tensor blk.0.attn_q_norm.weight, which"),
        (
            "llama",
            {},
            {"blk.0.attn_k.weight": [256, 128]},
            "[256, 128], but the file's keys call for [128, 256]",
        ),
        ("llama", {}, {"rope_freqs.weight": [16]}, "has the shape [16], but the file's keys call for [32]"),
        ("llama-fused", {}, {"blk.0.attn_qkv.weight": [288, 256]}, "has 32 more rows than its keys call for"),
        ("llama-fused", {}, {"blk.0.attn_qkv.weight": [224, 256]}, "has fewer rows than its keys call for"),
        ("granitemoe", {"expert_used_count": None}, {}, "granitemoe.expert_used_count is missing"),
        ("granite", {"logit_scale": 0.0}, {}, "granite.logit_scale must be a positive number"),
        (
            "qwen3_next",
            {"ssm.group_count": 3},
            {},
            "qwen3next.ssm.group_count must divide qwen3next.ssm.time",
        ),
        ("qwen3_next", {}, {"blk.0.ffn_up_exps.weight": None}, "lacks the tensor blk.0.ffn_up_exps.weight"),
    ],
)
def test_a_wrong_file_is_refused_in_its_own_words(converted, tmp_path, shape, keys, tensors, message):
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        load(changed(converted(shape), tmp_path, keys, tensors))
    assert "changed.gguf" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "does not divide this model's granitemoe.attention.head_count of 4"),
        ({"quantize": "int8"}, "this one is quantized already"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(packed_gguf, settings, message):
    with pytest.raises(SetupError, match=message):
        load(packed_gguf, **settings)


def test_quantize_rounds_f16_as_it_does_the_same_values_in_f32(converted, tmp_path):
    halves = quantized(converted("llama"), tmp_path / "f16.gguf", ["F16"])
    whole, settings = dequantized(halves, tmp_path / "f32.gguf"), {"dtype": "float32", "quantize": "int8"}
    assert torch.equal(answer_of(load(halves, **settings))[1], answer_of(load(whole, **settings))[1])


def test_auto_is_bfloat16_unless_all_is_f32_and_a_router_keeps_its_f32(converted, tmp_path):
    plain = converted("granitemoe")
    routers = {each.name: each.data for each in gguf.GGUFReader(plain).tensors if "ffn_gate_inp" in each.name}
    path = rewritten(
        quantized(plain, tmp_path / "all.gguf", ["Q8_0"]),
        tmp_path / "most.gguf",
        lambda _, tensors: tensors.update({name: (data, "F32") for name, data in routers.items()}),
    )
    assert [load(each).identity.dtype for each in (plain, path)] == ["float32", "bfloat16"]
    checkpoint = open_checkpoint(str(path), weights=True)
    build = outline(checkpoint)
    model = build_model(
        checkpoint, replace(build, weights=open_weights(checkpoint, build.config), dtype=torch.bfloat16)
    )
    moe = model.blocks[1][1].block
    assert np.array_equal(moe.router.parts[0].data, routers["blk.0.ffn_gate_inp.weight"])
    assert moe.experts.down.parts[0].format == FORMATS["Q8_0"]


def test_the_identity_changes_with_any_weight_and_with_a_familys_own_key(converted, tmp_path):
    def nudge(_, tensors):
        tensors["blk.1.ffn_down.weight"][0][-1, -1] *= 2

    path = converted("granite")
    nudged, scaled = (
        rewritten(path, tmp_path / "nudged.gguf", nudge),
        changed(path, tmp_path, {"logit_scale": 2.0}),
    )
    first, *others = (load(each).identity for each in (path, nudged, scaled))
    assert [(each.config, each.weights) != (first.config, first.weights) for each in others] == [True, True]


def test_the_size_of_a_slab_changes_nothing(packed_gguf, monkeypatch):
    whole = load(packed_gguf)
    monkeypatch.setattr(gguf_rows, "_SLAB_BYTES", 5000)
    pieces = load(packed_gguf)
    assert pieces.identity == whole.identity
    assert torch.equal(answer_of(pieces)[1], answer_of(whole)[1])
