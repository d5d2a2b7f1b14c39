"""The gated delta net: a layer that remembers its past in a state of fixed size."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import DeltaRule, Matrix
from pod_engine.models.parts import ForwardContext, Parts


@dataclass(frozen=True)
class DeltaNet:
    qkv: Matrix
    conv: Tensor
    rates: Matrix
    gates: Matrix
    rule: DeltaRule
    output: Matrix
    conv_state: slice
    rule_state: slice

    @classmethod
    def load(cls, parts: Parts, prefix: str) -> "DeltaNet":
        config, size = parts.config, parts.config.size
        key_heads, heads = size("linear_num_key_heads"), size("linear_num_value_heads")
        key_dim, value_dim = size("linear_key_head_dim"), size("linear_value_head_dim")
        gate = (config.architecture == "qwen4_exp" and config.config.get("output_gate_type")) or "silu"
        parts.require(gate in ("silu", "sigmoid"), f"output_gate_type {gate!r}")
        parts.require(heads % key_heads == 0, "linear_num_key_heads that doesn't divide the value heads")
        values, taps = heads * value_dim, size("linear_conv_kernel_dim", 4)
        width = 2 * key_heads * key_dim + values
        return cls(
            qkv=parts.linear(prefix, {"in_proj_qkv": width}, parts.hidden),
            conv=parts.conv(f"{prefix}.conv1d", width, taps),
            rates=parts.linear(prefix, {"in_proj_b": heads, "in_proj_a": heads}, parts.hidden),
            gates=parts.linear(prefix, {"in_proj_z": values}, parts.hidden),
            rule=DeltaRule(
                key_heads,
                heads,
                key_dim,
                value_dim,
                forget_scale=parts.floats(f"{prefix}.A_log", heads).exp(),
                forget_bias=parts.floats(f"{prefix}.dt_bias", heads),
                norm=parts.floats(f"{prefix}.norm.weight", value_dim),
                eps=parts.eps,
                sigmoid_gate=gate == "sigmoid",
            ),
            output=parts.linear(prefix, {"out_proj": parts.hidden}, values),
            conv_state=parts.state_columns([key_dim, key_dim, values // key_heads] * (taps - 1), key_heads),
            rule_state=parts.state_columns([key_dim * values // key_heads], key_heads),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        states, batch = context.states, context.batch
        qkv = ops.conv(ops.linear(x, self.qkv), self.conv, 1, states[:, self.conv_state], batch)
        rates, gates = ops.linear(x, self.rates), ops.linear(x, self.gates)
        out = ops.delta_rule(qkv, rates, gates, self.rule, states[:, self.rule_state], batch)
        return ops.linear(out, self.output)
