"""Turns the names under which trainers and their wrappers save tensors into those of the plain text model."""

import re
from collections.abc import Iterable

from kvrelay_core.quantization import UNUSED_PARTS

# Each of these holds a module, at any depth, and adds its own name to that one's tensors.
_WRAPPERS = {
    "_orig_mod",  # torch.compile
    "module",  # DDP and DeepSpeed
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_forward_module",  # Lightning
    "base_layer",  # PEFT
    "pretrained_model",  # TRL, beside a value head
}
# PEFT, a Lightning module and a multimodal model each nest the whole text model once more.
_NESTING = re.compile(r"^((model|base_model|language_model)\.)+")
# PEFT trains a copy of a whole module, such as the head, and keeps the original beside it.
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.[^.]+)?(?=\.[^.]+$)")

_UNUSED = re.compile(
    "|".join(
        [
            UNUSED_PARTS,
            r"^model\.(v_head|value_head|score)\.",  # a reward's head, under a wrapper's prefix
            # Buffers that follow from the config.
            r"(^|\.)rotary_emb\w*\.\w*(inv_freq|_cached)$",
            r"(^|\.)(position_ids|causal_mask|embed_scale|self_attn\.(masked_)?bias)$",
            # The state of Transformer Engine and of profilers, and what PEFT has replaced by a trained copy.
            r"(^|\.)(_extra_state|total_ops|total_params)$|\.original_module\.",
            # A quantized checkpoint's scales for activations and the KV cache, which stay unquantized here.
            r"\.(activation|input|input_global|kv|[qkv])_scale$",
        ]
    )
)
_ADAPTER = re.compile(r"(^|\.)(lora_\w+|ia3_l|prompt_encoder|trainable_tokens_delta)(\.|$)")

MERGE_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and save that"


def plain_name(stored: str) -> str:
    name = _TRAINED_COPY.sub("", ".".join(part for part in stored.split(".") if part not in _WRAPPERS))
    inner = _NESTING.sub("", name)
    return inner if inner == name or inner.startswith("lm_head.") else f"model.{inner}"


def plain_names(stored: Iterable[str]) -> dict[str, str]:
    """For all of a checkpoint's tensors. A model that was saved without its head has no prefix of its own."""
    names = {name: plain_name(name) for name in stored}
    if "embed_tokens.weight" not in names.values():
        return names
    return {
        name: plain if plain.startswith(("model.", "lm_head.")) else f"model.{plain}"
        for name, plain in names.items()
    }


def is_unused(plain: str) -> bool:
    return bool(_UNUSED.search(plain))


def is_adapter(plain: str) -> bool:
    return bool(_ADAPTER.search(plain))
