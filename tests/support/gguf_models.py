"""Tiny GGUF models: each family through llama.cpp's converter, and changed copies of those."""

import contextlib
import importlib
import json
import sys
from unittest import mock

import gguf
import numpy as np
import tokenizers
import torch

from kvrelay_core.gguf.header import SUPPORTED_TYPES
from support import llama_cpp
from support.checkpoints import EOS, VOCAB_SIZE, make_tiny, random_prompt, with_tensors
from support.engine import Driver
from support.families import FULL, GRANITE, LINEAR, SLIDING, YARN, with_mxfp4_experts

SPREAD = 0.06  # of the weights

# Rows are whole blocks of every type, and two ranks cut some of those blocks.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "initializer_range": SPREAD,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 32,
}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 11, "pad_token_id": 0}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.125,
    "short_factor": [1.0, 1.1, 1.3, 1.4],
    "long_factor": [1.5, 4.0, 9.0, 12.0],
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
_QWEN_MTP = "mtp.layers.0.self_attn.o_proj.weight"
_BIASES = {"attention_bias": True, "mlp_bias": True}

# By the family and a variant. They ask for nothing that the converter drops, such as Mistral's window.
SHAPES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "llama-fused": _BIASES | {"head_dim": 32, "converter": {"fuse_qkv": True}},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _HYBRID | {"layer_types": [FULL, LINEAR], "multimodal": True, "unused": _QWEN_MTP},
    "qwen3_5_moe_text": _HYBRID_EXPERTS | {"unused": _QWEN_MTP, "converter": {"fuse_gate_up_exps": True}},
    "qwen3_next": _HYBRID_EXPERTS | {"unused": _QWEN_MTP},
    "qwen4_exp_text": _HYBRID_EXPERTS | {"ple_layer_ids": [1], "indexer_budget": 8, "hc_count": 2},
    "smollm3": {"num_hidden_layers": 4},
    "granite": GRANITE | _BIASES,
    "granitemoe": GRANITE | {"num_local_experts": 3, "tie_word_embeddings": True},
    "mistral": {
        "sliding_window": None,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    },
    "mistral-wrapped": {"sliding_window": None, "multimodal": True},
    "ministral3": {
        "rope_parameters": YARN
        | {
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "phi3": {"sliding_window": 15, "original_max_position_embeddings": 64, "rope_parameters": _LONGROPE},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "intermediate_size": 64,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 11,
        "final_logit_softcapping": 5.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "intermediate_size": 64,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "unused": "model.layers.2.self_attn.k_proj.weight",
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_text-experts": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified_text": _GEMMA4
    | {"attention_k_eq_v": True, "multimodal": True, "moe_intermediate_size": None},
    "glm4_moe": {
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
        "unused": "model.layers.2.eh_proj.weight",
    },
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "tie_word_embeddings": True},
    "deepseek_v3": _LATENT
    | {
        "n_group": 2,
        "topk_group": 1,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        "unused": "model.layers.2.eh_proj.weight",
    },
    "gpt_oss": {
        "sliding_window": 9,
        "intermediate_size": 64,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "mxfp4": True,
    },
}

_converters_gguf = {}  # llama.cpp's own copy of the package, which is newer than the one on PyPI


def make_converted(folder, shape):
    """A checkpoint, and its GGUF file in F32."""
    options = _SIZES | SHAPES[shape]
    unused, is_mxfp4, flags = (
        options.pop("unused", None),
        options.pop("mxfp4", False),
        options.pop("converter", {}),
    )
    checkpoint = make_tiny(folder / "plain", shape.partition("-")[0], **options)
    if unused:  # released checkpoints have it, and transformers neither saves nor reads it
        checkpoint = with_tensors(
            checkpoint, folder / "more", lambda tensors: tensors.update({unused: torch.ones(2, 32)})
        )
    if is_mxfp4:
        checkpoint, _ = with_mxfp4_experts(checkpoint, folder)
    return checkpoint, convert(checkpoint, folder / "f32.gguf", **flags)


def convert(checkpoint, target, kind="ALL_F32", **flags):
    """convert_hf_to_gguf.py in this process. It is told that the tiny tokenizer is of GPT-2's kind."""
    _fill_vocabulary(checkpoint)
    with _converter() as (conversion, theirs), torch.inference_mode():
        settings = conversion.ModelBase.load_hparams(checkpoint, False)
        # transformers renames these layers of Qwen4, and the converter knows only their first name.
        settings = json.loads(json.dumps(settings).replace("indexed_attention", FULL))
        model = conversion.get_model_class(
            conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        )
        model = model(checkpoint, theirs.LlamaFileType[kind], target, eager=True, hparams=settings, **flags)
        text_model = getattr(model, "impl", model)
        text_model.set_vocab, text_model.get_vocab_base_pre = text_model._set_vocab_gpt2, lambda _: "gpt-2"
        model.write()
    return target


def _fill_vocabulary(checkpoint):
    """The converter cuts Gemma's embedding to the tokenizer's size. transformers adds a token for Qwen."""
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.add_special_tokens(
        [f"<|{number}|>" for number in range(tokenizer.get_vocab_size(), VOCAB_SIZE - 1)]
    )
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    config = checkpoint / "tokenizer_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )


@contextlib.contextmanager
def _converter():
    def swap_in(modules):
        old = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}
        sys.modules.update(modules)
        return old

    source, ours = llama_cpp.source(), swap_in(_converters_gguf)
    try:
        with mock.patch.object(sys, "path", [str(source / "gguf-py"), str(source), *sys.path]):
            yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        _converters_gguf.update(swap_in(ours))


def rewritten(path, target, change):
    """A copy, after `change` has had the keys and the tensors. A tensor is its array and its type's name."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = {each.name: (np.array(each.data), each.tensor_type.name) for each in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for name, value in keys.items():
        types = reader.fields[name].types if name in reader.fields else []
        if types and type(value) is type(reader.fields[name].contents()):
            writer.add_key_value(name, value, *types)
        else:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantized(path, target, types=SUPPORTED_TYPES, seed=0):
    """With a random one of these types for each matrix, among those whose blocks fit its rows."""
    random = np.random.default_rng(seed)

    def change(_, tensors):
        for name, (data, kind) in tensors.items():
            is_table = name == "per_layer_token_embd.weight" and "output_hc_up.weight" in tensors
            if kind == "F32" and data.ndim > 1 and name.endswith(".weight"):
                kinds = [gguf.GGMLQuantizationType[each] for each in (["IQ4_NL"] if is_table else types)]
                if fitting := [
                    each for each in kinds if data.shape[-1] % gguf.GGML_QUANT_SIZES[each][0] == 0
                ]:
                    chosen = fitting[random.integers(len(fitting))]
                    tensors[name] = _quantize(data, chosen, random), chosen.name

    return rewritten(path, target, change)


def dequantized(path, target):
    """In F32, by the `gguf` package."""

    def change(_, tensors):
        for name, (data, kind) in tensors.items():
            tensors[name] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind]), "F32"

    return rewritten(path, target, change)


# The types that the package can't quantize to, and where a block has its float16 factors.
_FACTORS = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}


def _quantize(data, kind, random):
    if kind.name not in _FACTORS:
        return gguf.quantize(data, kind)
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(data.size // num_values, num_bytes), dtype=np.uint8)
    halves, places = blocks.view(np.float16), [offset // 2 for offset in _FACTORS[kind.name]]
    halves[:, places] = random.choice([-1, 1], (len(blocks), 1))
    halves[:, places] *= SPREAD / gguf.dequantize(blocks[:64], kind).std()
    return blocks.reshape(*data.shape[:-1], -1)


def answer_of(model):
    """The tokens of a greedy answer, and the log-probabilities of the prompt's and of those."""
    driver, prompt = (
        Driver(model.scheduler, model.runner),
        (*random_prompt(20), EOS, *random_prompt(19, seed=1)),
    )
    job = driver.run(prompt, max_tokens=8, logprobs=3, prompt_logprobs=3)
    entries = [*driver.scores(job), *(token.logprobs for token in driver.tokens(job))]
    return driver.token_ids(job), torch.tensor([(entry.logprob, *entry.top_logprobs) for entry in entries])


def assert_same_answers(model, other):
    (tokens, logprobs), (other_tokens, other_logprobs) = answer_of(model), answer_of(other)
    torch.testing.assert_close(logprobs, other_logprobs, atol=5e-4, rtol=0)
    assert tokens == other_tokens
