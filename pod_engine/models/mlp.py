"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Experts, Matrix, Routing
from pod_engine.models.parts import ForwardContext, Parts, Weight


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    @classmethod
    def load(cls, parts: Parts, prefix: str, width: int) -> "Mlp":
        bias = parts.config.architecture == "llama" and parts.config.flag("mlp_bias")
        return cls(
            parts.linear(prefix, {"gate_proj": width, "up_proj": width}, parts.hidden, bias=bias, gated=True),
            parts.linear(prefix, {"down_proj": parts.hidden}, width, bias=bias),
        )

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    routing: Routing
    experts: Experts
    shared: tuple[Mlp, Matrix] | None  # an expert that every row uses, and its gate

    @classmethod
    def load(cls, parts: Parts, prefix: str) -> "Mixture":
        config, hidden, is_qwen4 = parts.config, parts.hidden, parts.config.architecture == "qwen4_exp"
        count = config.size("num_local_experts" if "num_local_experts" in config.config else "num_experts")
        top_k, width = config.size("num_experts_per_tok"), config.size("moe_intermediate_size")
        parts.require(top_k <= count, "num_experts_per_tok above the number of experts")

        def stack(fused: str, outputs: dict[str, int], inputs: int) -> Weight:
            if f"{prefix}.experts.{fused}" in parts.weights:
                return parts.weights.take(f"{prefix}.experts.{fused}", count, sum(outputs.values()), inputs)
            names = (f"{prefix}.experts.{index}" for index in range(count))
            return parts.joined({name: parts.stacked(name, outputs, inputs)[0][None] for name in names})

        gate_up = parts.matrix(
            stack("gate_up_proj", {"gate_proj": width, "up_proj": width}, hidden), gated=True
        )
        down = parts.matrix(stack("down_proj", {"down_proj": hidden}, width))
        parts.require_one_packing({f"{prefix}.experts gate_proj": gate_up, "down_proj": down})
        parts.expert_values += 3 * hidden * width * top_k * (1 - top_k / count)
        shared = None
        if is_qwen4:
            mlp = Mlp.load(parts, f"{prefix}.shared_expert", config.size("shared_expert_intermediate_size"))
            shared = mlp, parts.linear(prefix, {"shared_expert_gate": 1}, hidden)
        experts, routing = (
            Experts(gate_up, down, count),
            Routing(top_k, normalize=config.flag("norm_topk_prob", default=is_qwen4)),
        )
        return cls(parts.chooser(parts.weight(f"{prefix}.gate", count, hidden)), routing, experts, shared)

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        out = ops.experts(x, ops.route(ops.linear(x, self.router), self.routing), self.experts)
        if self.shared:
            mlp, gate = self.shared
            ops.inject(out, mlp(ops, x, context), ops.linear(x, gate), scale=1, gain=1)
        return out
