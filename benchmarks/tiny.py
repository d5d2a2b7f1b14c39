"""A checkpoint so small that a server's own work is all that shows."""

from pathlib import Path

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 257  # the bytes, and EOS
# One for each kind of cache: every token, a window, and a recurrent state.
FAMILIES: dict[str, dict[str, object]] = {
    "llama": {},
    "gemma3_text": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
        **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
    },
}


def make_tiny(folder: Path, family: str = "llama") -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        vocab_size=VOCAB_SIZE,
        eos_token_id=256,
        initializer_range=0.2,
        **FAMILIES[family],
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    save_byte_tokenizer(folder)
    return folder


def save_byte_tokenizer(folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
