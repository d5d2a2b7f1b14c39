"""Gemma 4: Gemma 3 with wider heads in full layers. Some sizes share keys, or add experts or embeddings."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from kvrelay_core.gguf.config import ModelKeys
from kvrelay_core.model_config import Count, Flag, RopeConfig, Section, Size
from kvrelay_kernels.formats import CHUNK
from kvrelay_kernels.fused import join_rows, parts_of
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.packed import Packed
from kvrelay_kernels.weights import GELU, Matrix, Routing
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require
from pod_engine.models.context import Block, ForwardContext, Model
from pod_engine.models.families import gemma3
from pod_engine.models.families.gemma3 import GemmaConfig, PostNorm, RopeByLayerType
from pod_engine.models.gguf_form import EXPERT_KEYS, Fields, GgufForm
from pod_engine.models.layers.attention import Attention, Heads
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.layers.moe import MoE, load_experts
from pod_engine.models.weights.gguf_names import mlp_names


class LayerConfig(Section):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Config(GemmaConfig):
    num_hidden_layers: Size = 30
    sliding_window: Size | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_parameters: RopeByLayerType = RopeByLayerType(
        full_attention=RopeConfig(rope_type="proportional", partial_rotary_factor=0.25)
    )
    # The full layers' heads are given by the first two, or else by the third.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerConfig] | None = None
    attention_k_eq_v: Flag = False  # full layers take their values from k_proj
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: Flag = False  # in those layers
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: Flag = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def slides(self, index: int) -> bool:
        return super().slides(index) and index < self.num_hidden_layers - 1

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads_of(self, index: int) -> LayerConfig:
        if self.per_layer_config is not None:
            return {key.lstrip("0"): own for key, own in self.per_layer_config.items()}.get(
                str(index).lstrip("0"), LayerConfig()
            )
        if self.slides(index):
            return LayerConfig()
        num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerConfig(head_dim=self.global_head_dim, num_key_value_heads=num_kv_heads)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        layers = range(self.num_hidden_layers)
        require(
            {*map(self.slides, layers)}
            == {self.slides(index) for index in layers if not self.shares_kv(index)},
            "num_kv_shared_layers must leave an unshared layer of each type",
        )
        require(
            self.vocab_size_per_layer_input >= self.vocab_size or not self.hidden_size_per_layer_input,
            "vocab_size_per_layer_input must be at least vocab_size",
        )
        return self


@dataclass(frozen=True)
class ExpertsBranch:
    """Runs beside the dense MLP. Its router and its experts each have their own norm of the residual."""

    router_norm: Tensor
    input_norm: Tensor
    moe: MoE
    output_norm: Tensor
    eps: float

    @classmethod
    def load(cls, build: LayerBuilder, config: Config, prefix: str) -> "ExpertsBranch":
        count, top_k, size = (
            config.num_experts or 0,
            config.top_k_experts or 0,
            config.moe_intermediate_size or 0,
        )
        build.require(
            count and top_k and size,
            "enable_moe_block without num_experts, top_k_experts and moe_intermediate_size",
        )
        router = build.chooser(build.weight(f"{prefix}.router.proj", count, build.hidden))
        routing = Routing(
            top_k, normalize=True, scales=build.floats(f"{prefix}.router.per_expert_scale", count)
        )
        return cls(
            router_norm=build.floats(f"{prefix}.router.scale", build.hidden) * build.hidden**-0.5,
            input_norm=build.norm(f"{prefix}.pre_feedforward_layernorm_2"),
            moe=MoE.of(build, router, routing, load_experts(build, prefix, count, size)),
            output_norm=build.norm(f"{prefix}.post_feedforward_layernorm_2"),
            eps=build.eps,
        )

    def __call__(self, ops: Ops, residual: Tensor, context: ForwardContext) -> Tensor:
        x, router_input = (
            ops.add_rms_norm(residual, None, own, self.eps) for own in (self.input_norm, self.router_norm)
        )
        return ops.add_rms_norm(self.moe(ops, x, context, router_input), None, self.output_norm, self.eps)


@dataclass(frozen=True)
class LayerInput:
    """Gates one more embedding of the token into a layer's result. It is whole on every rank."""

    table: Matrix
    projection: Matrix  # of the token's main embedding
    projection_norm: Tensor
    gate: Matrix
    output: Matrix
    output_norm: Tensor
    eps: float

    @classmethod
    def load_all(cls, build: LayerBuilder, config: Config) -> list["LayerInput"]:
        """The table and the projection are stored once, for all layers side by side."""
        count, width = config.num_hidden_layers, config.hidden_size_per_layer_input
        table = build.weight("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, count * width)
        build.require(
            isinstance(table, Tensor) or width % CHUNK == 0,
            f"a packed table whose hidden_size_per_layer_input is no multiple of {CHUNK}",
        )
        projection = build.weight("model.per_layer_model_projection", count * width, build.hidden)
        projection_norm, inputs = build.norm("model.per_layer_projection_norm", width), []
        for index in range(count):
            prefix, start = f"model.layers.{index}", index * width
            columns = [
                part.columns(torch.arange(start, start + width))
                if isinstance(part, Packed)
                else part[:, start : start + width]
                for part in parts_of(table)
            ]
            gate = build.linear(prefix, {"per_layer_input_gate": width}, build.hidden)
            own = cls(
                table=build.table(join_rows(columns)),
                projection=build.matrix(projection[start : start + width]),
                projection_norm=projection_norm,
                gate=replace(gate, activation=GELU),
                output=build.linear(prefix, {"per_layer_projection": build.hidden}, width),
                output_norm=build.norm(f"{prefix}.post_per_layer_input_norm"),
                eps=build.eps,
            )
            inputs.append(own)
        return inputs

    def __call__(self, ops: Ops, residual: Tensor, embedded: Tensor, context: ForwardContext) -> Tensor:
        ops.scale(projected := ops.linear(embedded, self.projection), self.projection.inputs**-0.5)
        ops.scale(own := ops.embed(self.table, context.batch.token_ids), self.table.inputs**0.5)
        ops.add(own, ops.add_rms_norm(projected, None, self.projection_norm, self.eps))
        ops.scale(own, 0.5**0.5)
        ops.multiply(own, ops.linear(residual, self.gate))
        return ops.add_rms_norm(ops.linear(own, self.output), None, self.output_norm, self.eps)


@dataclass(frozen=True)
class Layer:
    input_norm: Tensor
    attention: Block
    mlp_norm: Tensor
    mlp: Block
    experts: ExpertsBranch | None
    output_norm: Tensor
    layer_input: LayerInput | None
    scalar: float
    eps: float

    def __call__(self, ops: Ops, residual: Tensor, embedded: Tensor, context: ForwardContext) -> None:
        update = self.attention(ops, ops.add_rms_norm(residual, None, self.input_norm, self.eps), context)
        update = self.mlp(ops, ops.add_rms_norm(residual, update, self.mlp_norm, self.eps), context)
        experts = self.experts(ops, residual, context) if self.experts else None
        ops.add(residual, ops.add_rms_norm(update, experts, self.output_norm, self.eps))
        if self.layer_input:
            ops.add(residual, self.layer_input(ops, residual, embedded, context))
        ops.scale(residual, self.scalar)


@dataclass(frozen=True)
class Gemma4:
    embedding: Embedding
    head: Matrix
    layers: list[Layer]
    final_norm: Tensor
    eps: float

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        embedded = self.embedding(ops, context)
        residual = ops.repeat(embedded, 1)  # a copy
        for layer in self.layers:
            layer(ops, residual, embedded, context)
        return ops.add_rms_norm(residual, None, self.final_norm, self.eps)


def load(build: LayerBuilder, config: Config) -> Model:
    layer_inputs = LayerInput.load_all(build, config) if config.hidden_size_per_layer_input else None
    embedding, head = load_embedding_and_head(build, build.hidden**0.5)
    latest: dict[bool, Attention] = {}  # by whether it slides
    layers = []
    for index, prefix in build.layers():
        slides, shares = config.slides(index), config.shares_kv(index)
        latest[slides] = _load_attention(build, config, index, latest[slides] if shares else None)
        mlp: Block = Mlp.load(
            build, f"{prefix}.mlp", config.intermediate_size * (1 + (shares and config.use_double_wide_mlp))
        )
        if config.enable_moe_block:
            mlp = PostNorm(mlp, build.norm(f"{prefix}.post_feedforward_layernorm_1"), build.eps)
        layer = Layer(
            input_norm=build.norm(f"{prefix}.input_layernorm"),
            attention=PostNorm(latest[slides], build.norm(f"{prefix}.post_attention_layernorm"), build.eps),
            mlp_norm=build.norm(f"{prefix}.pre_feedforward_layernorm"),
            mlp=mlp,
            experts=ExpertsBranch.load(build, config, prefix) if config.enable_moe_block else None,
            output_norm=build.norm(f"{prefix}.post_feedforward_layernorm"),
            layer_input=layer_inputs[index] if layer_inputs else None,
            scalar=build.weights.take(f"{prefix}.layer_scalar", 1).item(),
            eps=build.eps,
        )
        layers.append(layer)
    return Gemma4(embedding, config.capped(head), layers, build.norm("model.norm"), build.eps)


def _load_attention(build: LayerBuilder, config: Config, index: int, shared: Attention | None) -> Attention:
    """With `shared`, the layer has only queries, and attends to that layer's keys and values."""
    prefix, own, bias = f"model.layers.{index}.self_attn", config.heads_of(index), config.attention_bias
    heads = Heads.split(build, own.head_dim, own.num_key_value_heads)
    rows = heads.projections
    if shared:
        build.weights.skip(rf"{prefix}\.[kv]_(proj|norm)\..*")
        return replace(
            shared,
            qkv=build.linear(prefix, {"q_proj": rows["q_proj"]}, build.hidden, bias=bias),
            rope=replace(shared.rope, query_norm=build.norm(f"{prefix}.q_norm", heads.dim)),
            output=build.linear(prefix, {"o_proj": build.hidden}, rows["q_proj"], bias=bias),
            stores=False,
        )
    qkv = None
    if config.attention_k_eq_v and not config.slides(index):
        weight, biases = build.stacked(
            prefix, {name: rows[name] for name in ("q_proj", "k_proj")}, build.hidden, bias=bias
        )
        keys_twice = torch.cat([torch.arange(len(weight)), torch.arange(len(rows["q_proj"]), len(weight))])
        qkv = build.matrix_of_rows(weight, biases, keys_twice)
    attention = Attention.load(
        build,
        prefix,
        heads=heads,
        qkv=qkv,
        rotation=build.rotation(heads.dim, config.rope_of(index)),
        window=config.sliding_window if config.slides(index) else None,
        scale=1,
        bias=bias,
        output_bias=bias,
        head_norms=True,
    )
    return replace(attention, rope=replace(attention.rope, value_norm=build.constant(heads.dim, 1)))


def gguf_fields(file: ModelKeys) -> Fields:
    fields, tensors = gemma3.gguf_windows(file), file.header.tensors
    slides = [each == "sliding_attention" for each in fields["layer_types"]]
    head_dims = {False: file.size("attention.key_length"), True: file.size("attention.key_length_swa")}
    file.expect("attention.value_length_swa", head_dims[True])
    file.expect("rope.dimension_count_swa", head_dims[True])
    kv_heads, widths = (
        file.of_layers(key, int) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    first_full = f"blk.{slides.index(False) if False in slides else 0}"
    return fields | {
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": head_dims[each], "num_key_value_heads": kv_heads[index]}
            for index, each in enumerate(slides)
        },
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in tensors
        and f"{first_full}.attn_v.weight" not in tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": math.prod(
            tensors.get("per_layer_token_embd.weight", tensors["token_embd.weight"]).shape[:-1]
        ),
        "enable_moe_block": bool(file.get("expert_count")),
    }


GGUF = GgufForm(
    {
        **gemma3.GGUF.keys,
        **EXPERT_KEYS,
        "top_k_experts": "expert_used_count",
        "num_kv_shared_layers": "attention.shared_kv_layers",
        "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    },
    gguf_fields,
    lambda _: {
        **gemma3.GGUF_NORMS,
        "layer_scalar": "layer_output_scale.weight",
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        **mlp_names("experts", "_exps"),
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
)
