"""The gated MLP. Ranks divide its width."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        prefix: str,
        size: int,
        *,
        field: str = "intermediate_size",
        bias: bool = False,
        fused: bool = False,
    ) -> "Mlp":
        """`field` is the config's name for its size. A fused one stores gate and up as one tensor."""
        width = build.ranks.width(field, size)
        outputs = {"gate_up_proj": width + width} if fused else {"gate_proj": width, "up_proj": width}
        return cls(
            build.matrix(
                *build.stacked(prefix, outputs, build.hidden, bias=bias), gate=build.config.activation
            ),
            build.linear(prefix, {"down_proj": build.hidden}, width, bias=bias),
        )

    def own_part(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up), self.down)

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor:
        return context.all_reduce(ops, self.own_part(ops, x))
