"""Attention over a cache group's pages. Ranks divide it by head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import AttentionParams, Matrix, Rope
from pod_engine.cache.spec import CacheLayer, KVSpec
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.indexer import KeySelector
from pod_engine.models.weights.shard import TensorShard

MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class Heads:
    queries: TensorShard
    kv: TensorShard
    dim: int

    @classmethod
    def split(cls, build: LayerBuilder, dim: int | None = None, num_kv: int | None = None) -> "Heads":
        """By default of the config's sizes."""
        config, count = build.config, build.config.num_attention_heads
        dim, num_kv = dim or config.head_width, num_kv or config.num_key_value_heads or count
        build.require(
            dim % 2 == 0 and 0 < dim <= MAX_HEAD_DIM,
            f"head_dim {dim}; it must be even, and at most {MAX_HEAD_DIM}",
        )
        build.require(count % num_kv == 0, f"num_key_value_heads {num_kv}; it must divide the {count} heads")
        queries = build.ranks.heads("num_attention_heads", count)
        return cls(queries, build.ranks.shared_heads("num_key_value_heads", num_kv), dim)

    @property
    def projections(self) -> dict[str, TensorShard]:
        """The rows of each."""
        return {"q_proj": self.queries * self.dim, "k_proj": self.kv * self.dim, "v_proj": self.kv * self.dim}


@dataclass(frozen=True)
class Attention:
    qkv: Matrix
    rope: Rope
    cache: CacheLayer
    params: AttentionParams
    output: Matrix
    selector: KeySelector | None = None
    gate: Matrix | None = None
    stores: bool = True  # or else `qkv` gives only queries, and `cache` is an earlier layer's

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        prefix: str,
        *,
        heads: Heads | None = None,
        qkv: Matrix | None = None,
        rotation: Tensor | None = None,
        window: int | None = None,
        scale: float | None = None,
        bias: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
        selector: KeySelector | None = None,
    ) -> "Attention":
        """`heads`, `qkv` and `rotation` are Llama's unless they are given."""
        heads = heads or Heads.split(build)
        rope = Rope(build.rotation(heads.dim) if rotation is None else rotation, eps=build.eps)
        if head_norms:
            query_norm, key_norm = (build.norm(f"{prefix}.{name}_norm", heads.dim) for name in "qk")
            rope = replace(rope, query_norm=query_norm, key_norm=key_norm)
        if window and window >= build.config.context_length:
            window = None
        spec = KVSpec(heads.kv.total, heads.dim, window)
        if selector:
            spec = replace(spec, entry_dim=selector.dim, entry_tokens=selector.indexer.key_slots)
        return cls(
            qkv=qkv or build.linear(prefix, heads.projections, build.hidden, bias=bias),
            rope=rope,
            cache=build.cache.add_kv(spec),
            params=AttentionParams(scale, window, first=build.first_position),
            output=build.linear(
                prefix, {"o_proj": build.hidden}, heads.queries * heads.dim, bias=output_bias
            ),
            selector=selector,
        )

    @classmethod
    def load_gated(
        cls, build: LayerBuilder, prefix: str, *, bias: bool, selector: KeySelector | None = None
    ) -> "Attention":
        """With a sigmoid gate on its result. In q_proj, each head's rows are followed by its gate's."""
        heads = Heads.split(build)
        outputs = heads.projections | {"q_proj": heads.queries * (2 * heads.dim)}
        weight, biases = build.stacked(prefix, outputs, build.hidden, bias=bias)
        rows = torch.arange(len(weight))
        is_gate = (rows < len(outputs["q_proj"])) & (rows // heads.dim % 2 == 1)
        qkv, gate = (build.matrix_of_rows(weight, biases, own) for own in (rows[~is_gate], rows[is_gate]))
        plain = cls.load(build, prefix, qkv=qkv, output_bias=bias, head_norms=True, selector=selector)
        return replace(plain, gate=gate)

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        group, layer = self.cache
        pool, batch, heads = context.pools[group], context.batch.of_group(group), ops.linear(x, self.qkv)
        if self.stores:
            queries = ops.rope_store(heads, self.rope, pool, layer, batch)
        else:
            queries = ops.rotate_queries(heads, self.rope, pool.shape, batch)
        selection = (
            self.selector(ops, x, pool.entries[layer], context.states, batch) if self.selector else None
        )
        out = ops.attention(queries, pool, layer, batch, self.params, selection)
        if self.gate:
            out = ops.gate(out, ops.linear(x, self.gate))
        return context.all_reduce(ops, ops.linear(out, self.output))
