"""Attention over the KV pool: plain, with an output gate, or sparse."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_kernels.interface import Ops, Selection
from kvrelay_kernels.kv_pool import KVShape
from kvrelay_kernels.weights import AttentionParams, Indexer, Matrix, Rope
from pod_engine.models.parts import ForwardContext, Parts


def head_dim(config: Checkpoint) -> int:
    default = {"qwen3": 128, "qwen3_5": 256, "qwen4_exp": 256}.get(config.architecture)
    return config.size(
        "head_dim", default or config.size("hidden_size") // config.size("num_attention_heads")
    )


def num_kv_heads(config: Checkpoint) -> int:
    return config.size("num_key_value_heads", config.size("num_attention_heads"))


def group_size(config: Checkpoint) -> int:
    """The tokens that share an indexer key. A page must hold whole groups."""
    return config.size("indexer_compress_ratio") if config.architecture == "qwen4_exp" else 1


def kv_shape(config: Checkpoint, dtype: torch.dtype) -> KVShape:
    # Pages name prefixes even in a model where no layer attends.
    num_layers = max(1, config.layer_types.count("attention"))
    index_dim = config.size("indexer_head_dim") if config.architecture == "qwen4_exp" else 0
    return KVShape(
        num_layers, num_kv_heads(config), head_dim(config), dtype, -(-index_dim // group_size(config))
    )


@dataclass(frozen=True)
class KeySelector:
    queries: Matrix
    keys: Matrix
    indexer: Indexer
    tail: slice  # of a state: the raw keys of an unfinished group

    @classmethod
    def load(cls, parts: Parts, prefix: str) -> "KeySelector":
        size = parts.config.size
        dim, budget, group = size("indexer_head_dim"), size("indexer_budget"), group_size(parts.config)
        parts.require(size("indexer_kv_heads") == 1, "indexer_kv_heads other than 1")
        parts.require(budget % group == 0, "an indexer_budget that indexer_compress_ratio doesn't divide")
        parts.require(2 * parts.rotation.shape[2] <= dim, "a rope that is wider than indexer_head_dim")
        weight, _ = parts.stacked(
            prefix, {"index_qk_proj": (size("indexer_n_heads") + 1) * dim}, parts.hidden
        )
        query_norm, key_norm = (parts.norm(f"{prefix}.{name}_layernorm", dim) for name in "qk")
        indexer = Indexer(Rope(parts.rotation, query_norm, key_norm, parts.eps), budget // group, group)
        tail = parts.state_columns([(group - 1) * dim])
        return cls(parts.chooser(weight[:-dim]), parts.chooser(weight[-dim:]), indexer, tail)

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext, layer: int) -> Selection:
        queries, keys = ops.linear(x, self.queries), ops.linear(x, self.keys)
        index_keys, tail = context.pool.index_keys[layer], context.states[:, self.tail]
        return ops.select_keys(queries, keys, self.indexer, index_keys, tail, context.batch)


@dataclass(frozen=True)
class Attention:
    layer: int  # of the KV pool
    qkv: Matrix
    rope: Rope
    gate: Matrix | None
    selector: KeySelector | None
    output: Matrix

    @classmethod
    def load(cls, parts: Parts, prefix: str) -> "Attention":
        config, family = parts.config, parts.config.architecture
        shape, num_heads = kv_shape(config, parts.dtype), config.size("num_attention_heads")
        dim, gated = shape.head_dim, config.is_hybrid
        parts.require(not config.flag("use_sliding_window"), "sliding-window attention (use_sliding_window)")
        parts.require(dim % 2 == 0 and dim <= 512, f"head_dim {dim} (odd, or over 512)")
        parts.require(num_heads % shape.num_heads == 0, "num_key_value_heads that doesn't divide the heads")

        q, kv, bias = num_heads * dim, shape.num_heads * dim, config.flag("attention_bias")
        outputs = {"q_proj": q * (1 + gated), "k_proj": kv, "v_proj": kv}
        weight, biases = parts.stacked(prefix, outputs, parts.hidden, bias=bias or family == "qwen2")

        def matrix(rows: Tensor) -> Matrix:
            return parts.matrix(weight[rows], None if biases is None else biases[rows])

        rows = torch.arange(len(weight))
        is_gate = (rows < 2 * q) & (rows // dim % 2 == 1) & gated  # each query head is followed by its gate
        rope = Rope(parts.rotation)
        if family not in ("llama", "qwen2"):
            query_norm, key_norm = (parts.norm(f"{prefix}.{name}_norm", dim) for name in "qk")
            rope = Rope(parts.rotation, query_norm, key_norm, parts.eps)
        return cls(
            layer=parts.kv_layer(),
            qkv=matrix(rows[~is_gate]),
            rope=rope,
            gate=matrix(rows[is_gate]) if gated else None,
            selector=KeySelector.load(parts, f"{prefix}.indexer") if shape.index_width else None,
            output=parts.linear(prefix, {"o_proj": parts.hidden}, q, bias=bias and family != "qwen2"),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        queries = ops.rope_store(ops.linear(x, self.qkv), self.rope, context.pool, self.layer, context.batch)
        selection = self.selector(ops, x, context, self.layer) if self.selector else None
        out = ops.attention(queries, context.pool, self.layer, context.batch, AttentionParams(), selection)
        if self.gate:
            out = ops.gate(out, ops.linear(x, self.gate))
        return ops.linear(out, self.output)
