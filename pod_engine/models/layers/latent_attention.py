"""Multi-head latent attention, which caches one latent for all heads. Ranks divide it by head.

No token's keys or values are ever expanded. A query is mapped into the latents' space, and its weighted sum
of latents is mapped out. Prefill does the same as decode, so that their bits agree.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay_core.model_config import Flag, RopeConfig, Section, Size
from kvrelay_kernels import fused
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import AttentionParams, LatentRope, Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.attention import MAX_HEAD_DIM
from pod_engine.models.layers.entries import EntryCache
from pod_engine.models.weights.shard import TensorShard

_INNER_EPS = 1e-6  # of both latents' norms, whatever rms_norm_eps is


class LatentConfig(Section):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: Flag = True
    attention_bias: Flag = False


@dataclass(frozen=True)
class QueryLatent:
    """The narrow, normed vector that queries are made from."""

    down: Matrix
    norm: Tensor
    eps: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add_rms_norm(ops.linear(x, self.down), None, self.norm, self.eps)


@dataclass(frozen=True)
class LatentAttention:
    query_latent: QueryLatent | None
    plain_queries: Matrix  # the part of each head that has no rope
    turning_queries: Matrix
    query_rope: LatentRope
    into_latent: Matrix
    latent: Matrix
    latent_rope: LatentRope
    cache: EntryCache
    params: AttentionParams
    out_of_latent: Matrix
    output: Matrix

    @classmethod
    def load(cls, build: LayerBuilder, prefix: str, config: LatentConfig) -> "LatentAttention":
        rank, plain, turning = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
        build.require(rank <= MAX_HEAD_DIM, f"kv_lora_rank {rank}; it must be at most {MAX_HEAD_DIM}")
        build.require(turning % 2 == 0, f"qk_rope_head_dim {turning}; it must be even")
        heads = build.ranks.heads("num_attention_heads", build.config.num_attention_heads)
        bias, query_latent = config.attention_bias, None
        if width := config.q_lora_rank:
            down = build.linear(prefix, {"q_a_proj": width}, build.hidden, bias=bias)
            query_latent = QueryLatent(down, build.norm(f"{prefix}.q_a_layernorm", width), _INNER_EPS)
        name = f"{prefix}.q_b_proj" if width else f"{prefix}.q_proj"
        queries = build.weight(name, heads * (plain + turning), width or build.hidden)
        rows = torch.arange(len(queries)).view(len(heads), -1)
        rope = LatentRope(build.rotation(turning), interleaved=config.rope_interleave)
        into_latent, out_of_latent = _load_maps(build, prefix, config, heads)
        return cls(
            query_latent=query_latent,
            plain_queries=build.matrix(queries[rows[:, :plain].flatten()]),
            turning_queries=build.matrix(queries[rows[:, plain:].flatten()]),
            query_rope=rope,
            into_latent=build.grouped(into_latent),
            latent=build.linear(prefix, {"kv_a_proj_with_mqa": rank + turning}, build.hidden, bias=bias),
            latent_rope=replace(rope, norm=build.norm(f"{prefix}.kv_a_layernorm", rank), eps=_INNER_EPS),
            cache=EntryCache.add(build, rank + turning),
            params=AttentionParams(
                _yarn_sharpening(build.config.rope) / math.sqrt(plain + turning), first=build.first_position
            ),
            out_of_latent=build.grouped(out_of_latent),
            output=build.linear(prefix, {"o_proj": build.hidden}, heads * config.v_head_dim, bias=bias),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        latents, rank = self.cache.entries(context), self.into_latent.outputs
        ops.store_entries(ops.linear(x, self.latent), self.latent_rope, latents)
        source = self.query_latent(ops, x) if self.query_latent else x
        turning = ops.linear(source, self.turning_queries)
        queries = ops.join_heads(
            ops.linear(ops.linear(source, self.plain_queries), self.into_latent),
            ops.turn_heads(turning, self.query_rope, latents.dim - rank, context.batch),
            self.into_latent.num_groups,
        )
        values = ops.linear(ops.latent_attention(queries, latents, rank, self.params), self.out_of_latent)
        return context.all_reduce(ops, ops.linear(values, self.output))


def _load_maps(
    build: LayerBuilder, prefix: str, config: LatentConfig, heads: TensorShard
) -> tuple[Weight, Weight]:
    """Each head's two halves of kv_b_proj. The keys' half is transposed, for which it has to be unpacked."""
    rank, plain = config.kv_lora_rank, config.qk_nope_head_dim
    if f"{prefix}.k_b_proj.weight" in build.weights:  # llama.cpp's converter has done it
        return (
            build.weights.stack(f"{prefix}.k_b_proj.weight", heads, rank, plain),
            build.weights.stack(f"{prefix}.v_b_proj.weight", heads, config.v_head_dim, rank),
        )
    both = build.weight(f"{prefix}.kv_b_proj", heads * (plain + config.v_head_dim), rank)
    rows = torch.arange(len(both)).view(len(heads), -1)
    keys = torch.stack([fused.unpacked(both[own[:plain]]).T for own in rows])
    return keys, fused.stack([both[own[plain:]] for own in rows])


def _yarn_sharpening(rope: RopeConfig) -> float:
    factor = 1 if rope.rope_type == "default" else max(rope.factor or 1, 1)
    return (1 + 0.1 * rope.mscale_all_dim * math.log(factor)) ** 2
