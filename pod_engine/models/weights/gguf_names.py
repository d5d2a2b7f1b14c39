"""Where llama.cpp's converter puts a checkpoint's tensors, and what it does to them on the way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

# From the length of one of the checkpoint's dimensions, to where the file has each of its entries.
Places: TypeAlias = Callable[[int], Tensor]


@dataclass(frozen=True)
class Origin:
    name: str  # in the file
    rows: Places = torch.arange
    columns: Places = torch.arange
    restore: Callable[[Tensor], Tensor] | None = None  # the checkpoint's values from the file's
    is_part: bool = False  # the file's tensor has other rows too; negative places count from its end
    is_key: bool = False  # whole numbers that the file keeps in a key of this name


# By the checkpoint's name. A name stands for itself, and for its .weight and .bias. Unless it starts with
# "model." or "lm_head", it is within each layer, on both sides. Of several origins, the file has one.
Names: TypeAlias = Mapping[str, str | Origin | tuple[str | Origin, ...]]


def minus_one(name: str) -> Origin:
    """A norm's weight that the checkpoint has as its difference from 1, and the file has whole."""
    return Origin(name, restore=lambda weight: weight - 1)


def qkv_names(rotated: Places = torch.arange) -> Names:
    """`rotated` is the order of query and key rows. The converter's --fuse-qkv joins all three."""

    def fused(rows: Places) -> Origin:
        return Origin("attn_qkv", rows, is_part=True)

    return {
        "self_attn.q_proj": (Origin("attn_q", rotated), fused(rotated)),
        "self_attn.k_proj": (Origin("attn_k", rotated), fused(lambda size: rotated(size) - 2 * size)),
        "self_attn.v_proj": ("attn_v", fused(lambda size: torch.arange(-size, 0))),
    }


def mlp_names(prefix: str, suffix: str = "") -> dict[str, str]:
    return {f"{prefix}.{name}_proj": f"ffn_{name}{suffix}" for name in ("gate", "up", "down")}


def expert_names(prefix: str) -> Names:
    """Gate and up are two stacks, or one with the converter's --fuse-gate-up-exps."""
    return mlp_names(f"{prefix}.experts", "_exps") | {
        f"{prefix}.experts.gate_up_proj": "ffn_gate_up_exps.weight"
    }


MTP_NORMS = {"enorm": "nextn.enorm", "hnorm": "nextn.hnorm", "shared_head.norm": "nextn.shared_head_norm"}
SHARED_NAMES: Names = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **qkv_names(),
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    **mlp_names("mlp"),
    "eh_proj": "nextn.eh_proj",
    **MTP_NORMS,
}
