"""The rows of the suite in tests/test_families.py: each family's tiny shapes, as changes to `make_tiny`'s.

The first shape of a family also runs in Triton's interpreter, whose time goes by the layers and the heads.
Every shape must divide among two ranks.
"""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import VOCAB_SIZE, copy_with, make_tiny, with_tensors
from support.deepseek import released_v3, released_v4

FEW = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
FEW_HYBRID = FEW | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "linear_num_value_heads": 2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 96}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 4.0, 9.0],
}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": VOCAB_SIZE}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "n_group": 1,
    "topk_group": 1,
}
FEW_LATENT = LATENT | FEW | {"num_key_value_heads": 2}
V4 = {
    "num_key_value_heads": 1,
    "index_n_heads": 24,  # with few heads, scores tie at 0, and transformers breaks ties at random
    "index_head_dim": 16,
    "qk_rope_head_dim": 8,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "swiglu_limit": 1.0,
}

SHAPES = {
    "llama": [FEW, {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "tie_word_embeddings": True}],
    "qwen2": [FEW, {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}],
    "qwen3": [FEW | {"head_dim": 16}, {"head_dim": 32, "tie_word_embeddings": True, "attention_bias": True}],
    "qwen3_moe": [
        FEW | {"norm_topk_prob": True, "num_experts": 3},
        {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "use_sliding_window": True,
            "sliding_window": 64,
        },
    ],
    "qwen3_5_text": [
        FEW_HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
        {"multimodal": True, "linear_value_head_dim": 80},
    ],
    "qwen3_5_moe_text": [FEW_HYBRID | {"num_experts": 3}, {"multimodal": True, "norm_topk_prob": False}],
    "qwen3_next": [FEW_HYBRID | {"num_experts": 3}, {"norm_topk_prob": False, "mlp_only_layers": [1]}],
    "qwen4_exp_text": [
        FEW_HYBRID | {"ple_layer_ids": [1], "num_experts": 3, "indexer_budget": 8},
        {"multimodal": True, "shard_size": "100KB"},
    ],
    "smollm3": [
        FEW | {"no_rope_layers": [0, 1]},
        {
            "num_hidden_layers": 5,
            "use_sliding_window": True,
            "sliding_window": 33,
            "tie_word_embeddings": False,
            "mlp_bias": True,
        },
    ],
    "granite": [
        FEW | GRANITE,
        GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ],
    "granitemoe": [
        FEW | GRANITE | {"num_local_experts": 3},
        GRANITE | {"num_experts_per_tok": 3, "tie_word_embeddings": True},
    ],
    "mistral": [FEW | {"sliding_window": 9}, {"sliding_window": None, "head_dim": 20, "multimodal": True}],
    "ministral3": [
        FEW
        | {
            "head_dim": 16,
            "rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
        },
        {
            "head_dim": 20,
            "sliding_window": 50,
            "multimodal": True,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
    ],
    "phi3": [
        FEW | {"sliding_window": 15},
        # transformers takes the long factors once a sequence is longer than this, as all of the suite's are.
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5},
        },
    ],
    "gemma3_text": [
        FEW
        | {
            "head_dim": 16,
            "sliding_window": 11,
            "layer_types": [SLIDING, FULL],
            "query_pre_attn_scalar": 24,
            "final_logit_softcapping": 5.0,
        },
        {
            "num_hidden_layers": 7,
            "head_dim": 20,
            "sliding_window": 32,
            "multimodal": True,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "attn_logit_softcapping": 2.0,
        },
    ],
    "gemma4_text": [
        FEW
        | GEMMA4
        | {
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, FULL, FULL],
            "sliding_window": 11,
            "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 8,
            "unused_tensor": "model.layers.2.self_attn.k_norm.weight",
            "final_logit_softcapping": 5.0,
        },
        GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "sliding_window": 37,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
            "pad_token_id": 0,
            "multimodal": True,
        },
        GEMMA4
        | {
            "num_hidden_layers": 3,
            "sliding_window": 32,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "attention_bias": True,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
        },
    ],
    "gemma4_unified_text": [
        FEW | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 11, "attention_k_eq_v": True},
        {"head_dim": 8, "global_head_dim": 16, "sliding_window": 32, "pad_token_id": 0, "multimodal": True},
    ],
    "glm4_moe": [
        FEW
        | {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 20,
            "unused_tensor": "model.layers.2.eh_proj.weight",
        },
        {
            "num_hidden_layers": 3,
            "head_dim": 16,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 12,
            "n_shared_experts": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "n_group": 4,
            "topk_group": 2,
            "norm_topk_prob": False,
            "routed_scaling_factor": 2.5,
        },
    ],
    "glm4_moe_lite": [
        FEW_LATENT | {"unused_tensor": "model.layers.2.eh_proj.weight"},
        LATENT | {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False, "attention_bias": True},
    ],
    "deepseek_v3": [
        FEW_LATENT | {"first_k_dense_replace": 1, "q_lora_rank": None},
        LATENT
        | {
            "first_k_dense_replace": 0,
            "kv_lora_rank": 64,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
            "released": True,
            "v_head_dim": 64,
            "moe_intermediate_size": 128,
            "initializer_range": 0.1,
        },
    ],
    "deepseek_v4": [
        FEW
        | V4
        | {
            "compress_ratios": [4, 128],
            "head_dim": 20,
            "q_lora_rank": 24,
            "o_groups": 2,
            "o_lora_rank": 12,
            "sliding_window": 8,
            "index_topk": 3,
            "n_routed_experts": 3,
            "moe_intermediate_size": 20,
            "hc_mult": 3,
            "hc_sinkhorn_iters": 3,
        },
        V4
        | {
            "hidden_size": 64,
            "num_hidden_layers": 4,
            "compress_ratios": [0, 4, 128, 4, 0],
            "num_attention_heads": 8,
            "head_dim": 32,
            "q_lora_rank": 32,
            "o_groups": 4,
            "o_lora_rank": 64,
            "index_topk": 24,
            "n_routed_experts": 4,
            "moe_intermediate_size": 128,
            "initializer_range": 0.1,
            "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
            "released": True,
        },
    ],
    "gpt_oss": [
        FEW
        | {
            "head_dim": 32,
            "sliding_window": 9,
            "intermediate_size": 64,
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "mxfp4": True,
        },
        {
            "num_hidden_layers": 3,
            "head_dim": 16,
            "sliding_window": 48,
            "num_local_experts": 8,
            "swiglu_limit": 1.5,
        },
    ],
}


def make_shape(folder, family, number):
    """The checkpoint to serve, and the one for transformers to run."""
    options = dict(SHAPES[family][number])
    is_mxfp4, unused = options.pop("mxfp4", False), options.pop("unused_tensor", None)
    is_released = options.pop("released", False)
    plain = make_tiny(folder / "plain", family, **options)
    if is_released:
        return released_v4(plain, folder, options) if family == "deepseek_v4" else released_v3(plain, folder)
    if unused:  # released checkpoints have it, and transformers neither saves nor reads it
        return with_tensors(
            plain, folder / "more", lambda tensors: tensors.update({unused: torch.ones(1)})
        ), plain
    return with_mxfp4_experts(plain, folder) if is_mxfp4 else (plain, plain)


def with_mxfp4_experts(plain, folder):
    """Random codes and scales, and a twin with what transformers unpacks from them."""
    unpacked = {}

    def pack(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    packed = copy_with(
        with_tensors(plain, folder / "draft", pack),
        folder / "packed",
        quantization_config={"quant_method": "mxfp4"},
    )
    shutil.rmtree(folder / "draft")
    return packed, with_tensors(plain, folder / "twin", lambda tensors: tensors.update(unpacked))
