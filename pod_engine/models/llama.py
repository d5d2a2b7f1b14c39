"""Llama, and Qwen2 and Qwen3, which differ from it only in their biases and per-head norms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.interface import Backend, Batch, KVPool, KVShape, Matrix, Ops, Rope
from pod_engine.models.weights import Weights


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "LlamaConfig":
        raw, family, size = checkpoint.config, checkpoint.architecture, checkpoint.size
        num_heads = size("num_attention_heads")
        config = cls(
            vocab_size=checkpoint.vocab_size,
            hidden_size=size("hidden_size"),
            mlp_size=size("intermediate_size"),
            num_layers=size("num_hidden_layers"),
            num_heads=num_heads,
            num_kv_heads=size("num_key_value_heads", num_heads),
            head_dim=size("head_dim", 128 if family == "qwen3" else size("hidden_size") // num_heads),
            eps=checkpoint.number(raw, "rms_norm_eps", 1e-6),
            qkv_bias=family == "qwen2" or checkpoint.flag("attention_bias"),
            output_bias=family != "qwen2" and checkpoint.flag("attention_bias"),
            mlp_bias=family == "llama" and checkpoint.flag("mlp_bias"),
            head_norms=family == "qwen3",
            tied=checkpoint.flag("tie_word_embeddings"),
        )
        partial = checkpoint.rope.get("partial_rotary_factor", raw.get("partial_rotary_factor"))
        unsupported = {
            f"hidden_act {raw.get('hidden_act')!r}": raw.get("hidden_act", "silu") != "silu",
            "sliding-window attention (use_sliding_window)": checkpoint.flag("use_sliding_window"),
            f"partial_rotary_factor {partial}": partial not in (None, 1),
            f"head_dim {config.head_dim} (odd, or over 512)": config.head_dim % 2 or config.head_dim > 512,
            "num_key_value_heads that doesn't divide num_attention_heads": num_heads % config.num_kv_heads,
        }
        for feature, present in unsupported.items():
            if present:
                raise SetupError(f"{checkpoint.config_path}: kvrelay does not support {feature}")
        return config

    def kv_shape(self, dtype: torch.dtype) -> KVShape:
        return KVShape(self.num_layers, self.num_kv_heads, self.head_dim, dtype)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    rope: Rope
    attention_output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Llama:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix
    eps: float

    @property
    def hidden_size(self) -> int:
        return self.head.inputs

    def forward(self, ops: Ops, batch: Batch, pool: KVPool) -> Tensor:
        """[rows, hidden_size], after the final norm."""
        residual = ops.embed(self.embedding, batch.token_ids)
        update = None
        for index, layer in enumerate(self.layers):
            x = ops.add_rms_norm(residual, update, layer.attention_norm, self.eps)
            queries = ops.rope_store(ops.linear(x, layer.qkv), layer.rope, pool, index, batch)
            update = ops.linear(ops.attention(queries, pool, index, batch), layer.attention_output)
            x = ops.add_rms_norm(residual, update, layer.mlp_norm, self.eps)
            update = ops.linear(ops.linear(x, layer.gate_up), layer.down)
        return ops.add_rms_norm(residual, update, self.final_norm, self.eps)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)


def load_llama(
    config: LlamaConfig, weights: Weights, rotation: Tensor, backend: Backend, dtype: torch.dtype
) -> Llama:
    hidden, mlp = config.hidden_size, config.mlp_size
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def norm(name: str, size: int = hidden) -> Tensor:
        return weights.take(f"{name}.weight", size).to(torch.float32, copy=True)

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        """Stack projections that read the same input into one matrix."""
        parts = [(f"{prefix}.{name}_proj", size) for name, size in outputs.items()]
        weight = torch.cat([weights.take(f"{name}.weight", size, inputs).to(dtype) for name, size in parts])
        biases = torch.cat([weights.take(f"{name}.bias", size) for name, size in parts]) if bias else None
        return backend.matrix(weight, biases, gated=gated)

    def layer(prefix: str) -> Layer:
        attention, rope = f"{prefix}.self_attn", Rope(rotation)
        if config.head_norms:
            head_norms = (norm(f"{attention}.{name}_norm", config.head_dim) for name in "qk")
            rope = Rope(rotation, next(head_norms), next(head_norms), config.eps)
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=linear(attention, {"q": q, "k": kv, "v": kv}, hidden, config.qkv_bias),
            rope=rope,
            attention_output=linear(attention, {"o": hidden}, q, config.output_bias),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=linear(f"{prefix}.mlp", {"gate": mlp, "up": mlp}, hidden, config.mlp_bias, gated=True),
            down=linear(f"{prefix}.mlp", {"down": hidden}, mlp, config.mlp_bias),
        )

    table = weights.take("model.embed_tokens.weight", config.vocab_size, hidden)
    embedding = head = backend.matrix(table.to(dtype))
    # Some tied checkpoints store the head as well. If it differs, transformers uses it, and so do we.
    if not config.tied or "lm_head.weight" in weights:
        own_head = weights.take("lm_head.weight", config.vocab_size, hidden)
        if not torch.equal(own_head, table):
            head = backend.matrix(own_head.to(dtype))
    layers = [layer(f"model.layers.{index}") for index in range(config.num_layers)]
    return Llama(embedding, layers, norm("model.norm"), head, config.eps)
