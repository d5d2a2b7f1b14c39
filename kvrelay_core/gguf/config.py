"""Turns a GGUF file's metadata into the config.json that its model would have."""

from typing import Any

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import Header


def config_of(header: Header) -> dict[str, Any]:
    metadata, name = header.metadata, header.architecture
    if name != "llama":
        raise SetupError(f"{header.path} has the architecture {name!r}; kvrelay runs llama")
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{header.path} lacks the tensor token_embd.weight")
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": metadata.get(f"{name}.context_length"),
        "hidden_size": metadata.get(f"{name}.embedding_length"),
        "intermediate_size": metadata.get(f"{name}.feed_forward_length"),
        "num_hidden_layers": metadata.get(f"{name}.block_count"),
        "num_attention_heads": metadata.get(f"{name}.attention.head_count"),
        "num_key_value_heads": metadata.get(f"{name}.attention.head_count_kv"),
        "head_dim": metadata.get(f"{name}.attention.key_length"),
        "rms_norm_eps": metadata.get(f"{name}.attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.get(f"{name}.rope.freq_base"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
