"""Small GGUF files, as the `gguf` package writes them."""

import gguf
import numpy as np

from kvrelay_core.gguf.header import read_header
from support import llama_cpp

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
# A SentencePiece vocabulary.
TOKENS = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁a",
    "ab",
    "▁ab",
    "▁",
    "a",
    "b",
]
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.scores": [-float(index) for index in range(len(TOKENS))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * 6],
    "tokenizer.chat_template": TEMPLATE,
}


def write(path, metadata, tensors=None, **options):
    """Return the file, or its first part. A key whose value is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in metadata.items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


def write_llama(path, changes=None, tensors=None, **options):
    """One layer with random weights."""
    sizes = {"context_length": 512, "embedding_length": 64, "feed_forward_length": 64, "block_count": 1}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"llama.{key}": value for key, value in sizes.items()} | VOCABULARY | (changes or {})
    shapes = {"token_embd": (len(metadata["tokenizer.ggml.tokens"] or TOKENS), 64), "output_norm": 64}
    shapes |= {f"blk.0.{name}_norm": 64 for name in ("attn", "ffn")}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (64, 64)
    random = np.random.default_rng(0)
    own = {f"{name}.weight": random.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    return write(path, metadata, own | (tensors or {}), **options)


def real_vocabulary(name):
    """One of llama.cpp's files that have a released model's vocabulary and no tensors."""
    return llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"


def tokenizer_keys(path):
    return {key: value for key, value in read_header(path).metadata.items() if key.startswith("tokenizer.")}
