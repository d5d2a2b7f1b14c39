"""The gated delta net, which keeps its past in a state of fixed size. Ranks divide it by key head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator
from torch import Tensor

from kvrelay_core.model_config import Section, Size
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import SILU, DeltaRule, Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require
from pod_engine.models.context import ForwardContext
from pod_engine.models.weights.shard import TensorShard


class DeltaNetConfig(Section):
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        require(
            self.linear_num_value_heads % self.linear_num_key_heads == 0,
            "linear_num_key_heads must divide linear_num_value_heads",
        )
        return self


@dataclass(frozen=True)
class DeltaHeads:
    """Each key head has `group` value heads."""

    keys: TensorShard
    group: int
    key_dim: int
    value_dim: int

    @property
    def values(self) -> TensorShard:
        return self.keys * self.group

    @property
    def qkv_rows(self) -> TensorShard:
        return self.keys * self.key_dim + self.keys * self.key_dim + self.values * self.value_dim


InputLoader = Callable[[LayerBuilder, str, DeltaHeads], tuple[Matrix, Matrix, Matrix]]


def load_separate_inputs(
    build: LayerBuilder, prefix: str, heads: DeltaHeads
) -> tuple[Matrix, Matrix, Matrix]:
    """The projections to queries, keys and values; to the rates; and to the gates."""
    return (
        build.linear(prefix, {"in_proj_qkv": heads.qkv_rows}, build.hidden),
        build.linear(prefix, {"in_proj_b": heads.values, "in_proj_a": heads.values}, build.hidden),
        build.linear(prefix, {"in_proj_z": heads.values * heads.value_dim}, build.hidden),
    )


@dataclass(frozen=True)
class DeltaNet:
    qkv: Matrix
    rates: Matrix
    gates: Matrix
    conv: Tensor
    rule: DeltaRule
    output: Matrix
    conv_state: slice
    rule_state: slice

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        prefix: str,
        config: DeltaNetConfig,
        *,
        load_inputs: InputLoader = load_separate_inputs,
        sigmoid_gate: bool = False,
    ) -> "DeltaNet":
        build.require(build.config.activation == SILU, "a delta net with a hidden_act other than 'silu'")
        key_dim, value_dim, taps = (
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
        keys = build.ranks.heads("linear_num_key_heads", config.linear_num_key_heads)
        heads = DeltaHeads(keys, config.linear_num_value_heads // keys.total, key_dim, value_dim)
        return cls(
            *load_inputs(build, prefix, heads),
            conv=build.conv(f"{prefix}.conv1d", heads.qkv_rows, taps),
            rule=DeltaRule(
                len(keys),
                len(heads.values),
                key_dim,
                value_dim,
                forget_scale=build.floats(f"{prefix}.A_log", heads.values).exp(),
                forget_bias=build.floats(f"{prefix}.dt_bias", heads.values),
                norm=build.floats(f"{prefix}.norm.weight", value_dim),
                eps=build.eps,
                sigmoid_gate=sigmoid_gate,
            ),
            output=build.linear(prefix, {"out_proj": build.hidden}, heads.values * value_dim),
            conv_state=build.cache.add_state(
                [key_dim, key_dim, heads.group * value_dim] * (taps - 1), keys.total
            ),
            rule_state=build.cache.add_state([key_dim * heads.group * value_dim], keys.total),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        states, batch = context.states, context.batch
        qkv = ops.conv(ops.linear(x, self.qkv), self.conv, 1, states[:, self.conv_state], batch)
        rates, gates = ops.linear(x, self.rates), ops.linear(x, self.gates)
        out = ops.delta_rule(qkv, rates, gates, self.rule, states[:, self.rule_state], batch)
        return context.all_reduce(ops, ops.linear(out, self.output))
