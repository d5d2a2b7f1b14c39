"""The models and sizes that the check runs: the real ones, and tiny ones for a rehearsal on the CPU."""

from dataclasses import dataclass
from typing import Any

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
FLASH_NEXT = {
    "model_type": "qwen4_exp_text",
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
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "eos_token_id": 248044,
}
# Every kind of layer, and a table that the disk holds easily.
FEW_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 100_000,
}
_TINY = {"vocab_size": 300, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_HYBRID = {
    **dict.fromkeys(("head_dim", "indexer_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "hc_lowrank"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"), 1),
    "num_experts": 2,
    "indexer_budget": 8,
    "indexer_n_heads": 16,
    "ple_embed_dim": 32,
    "ngram_vocab_size_base": 101,
    "eos_token_id": 1,
}


@dataclass(frozen=True)
class Sizes:
    device: str
    dtype: str
    dense: dict[str, Any]
    hybrid: dict[str, Any]
    wide_pages: dict[str, Any]  # the dense model's pages, with few weights
    pod_flags: tuple[str, ...]
    page_size: int
    streams: int
    prompts: tuple[int, int]  # of each stream: the longest that a decode pod computes, and one that travels
    answer: int
    scored_answer: int  # the length of those that are compared with transformers
    long_prompt: int  # and the context of the attention kernels
    copy_bytes: int
    cache_bytes: int  # several times what the device's cache holds
    repeats: int


REAL = Sizes(
    "cuda",
    "bfloat16",
    dense=LLAMA_8B,
    hybrid=FLASH_NEXT | FEW_LAYERS,
    wide_pages=LLAMA_8B | {"vocab_size": 4096, "intermediate_size": 256},
    pod_flags=("--gpu-memory-share=0.45",),
    page_size=16,
    streams=32,
    prompts=(64, 256),
    answer=128,
    scored_answer=48,
    long_prompt=4096,
    copy_bytes=2 << 30,
    cache_bytes=200 << 20,
    repeats=20,
)
_TINY_DENSE = LLAMA_8B | _TINY | {"num_hidden_layers": 1, "intermediate_size": 64, "initializer_range": 0.3}
REHEARSAL = Sizes(
    "cpu",
    "float32",
    dense=_TINY_DENSE,
    hybrid=REAL.hybrid | _TINY | _TINY_HYBRID | {"initializer_range": 0.3},
    wide_pages=_TINY_DENSE,
    pod_flags=(),
    page_size=4,
    streams=1,
    prompts=(2, 3),
    answer=2,
    scored_answer=2,
    long_prompt=6,
    copy_bytes=1 << 20,
    cache_bytes=0,
    repeats=1,
)
