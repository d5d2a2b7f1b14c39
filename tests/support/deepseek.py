"""Tiny checkpoints laid out as DeepSeek releases its own, each with a twin in floats for transformers."""

import json
import re

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import copy_with, with_tensors

BLOCK = 64  # 128 in the real ones
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
# The fields that transformers writes in place of DeepSeek's.
_DERIVED = ("layer_types", "mlp_layer_types", "rope_parameters", "compress_rates", "partial_rotary_factor")


def _fp8(weight, *, powers_of_two):
    """Its codes, a random scale for each block, and the floats that they make."""
    grid = [-(-size // BLOCK) for size in weight.shape]
    scales = 2.0 ** torch.randint(-8, -4, grid) * (1 if powers_of_two else 1 + torch.rand(grid))
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _mxfp4(weight):
    blocks = torch.randint(256, (1, len(weight), weight.shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T.contiguous()
    return blocks[0].flatten(1).view(torch.int8), scales[0].view(torch.float8_e8m0fnu), floats


def released_v3(plain, folder):
    floats = {}

    def pack(tensors):
        for name in [name for name in tensors if re.search(r"_proj(_with_mqa)?\.weight$", name)]:
            tensors[name], tensors[f"{name}_scale_inv"], floats[name] = _fp8(
                tensors[name], powers_of_two=False
            )

    packed = copy_with(
        with_tensors(plain, folder / "draft", pack), folder / "packed", quantization_config=FP8
    )
    return packed, with_tensors(plain, folder / "twin", lambda tensors: tensors.update(floats))


def released_v4(plain, folder, fields):
    """`fields` are those that the config was made from, under DeepSeek's names."""
    floats = {}

    def pack(tensors):
        for saved in list(tensors):
            name = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
            name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
            weight, scale_name = tensors.pop(saved), name.replace(".weight", ".scale")
            if ".experts." in name:
                weight, tensors[scale_name], floats[saved] = _mxfp4(weight)
            elif re.search(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight$", name):
                weight, scales, floats[saved] = _fp8(weight, powers_of_two=True)
                tensors[scale_name] = scales.to(torch.float8_e8m0fnu)
            tensors[name] = weight
        tensors["mtp.0.e_proj.weight"] = torch.ones(1)

    packed = with_tensors(plain, folder / "packed", pack)
    config = {
        key: value
        for key, value in json.loads((plain / "config.json").read_text()).items()
        if key not in _DERIVED
    }
    config |= fields | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, with_tensors(plain, folder / "twin", lambda tensors: tensors.update(floats))


# The released configs, in DeepSeek's own form.
_RELEASED_FP8 = FP8 | {"weight_block_size": [128, 128]}
V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    "quantization_config": _RELEASED_FP8,
}
V4_FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "sliding_window": 128,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    | {"beta_fast": 32, "beta_slow": 1},
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
    "quantization_config": _RELEASED_FP8 | {"scale_fmt": "ue8m0"},
}
