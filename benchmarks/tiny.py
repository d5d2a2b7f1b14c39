"""A checkpoint so small that a server's own work is all that shows."""

from pathlib import Path

import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB_SIZE = 257  # the bytes, and EOS


def make_tiny(folder: Path) -> Path:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig.from_dict(
        sizes | {"vocab_size": VOCAB_SIZE, "eos_token_id": 256, "initializer_range": 0.2}
    )
    LlamaForCausalLM(config).save_pretrained(folder)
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
