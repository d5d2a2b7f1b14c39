"""A mixture of experts. Ranks divide each expert's width, and each has the whole router."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_kernels import fused
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.interface import Ops, RouteStore
from kvrelay_kernels.weights import Experts, Matrix, Routing
from pod_engine.cache.spec import RouteSpec, expert_bytes
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.mlp import Mlp
from pod_engine.models.weights.shard import Dim


def load_experts(
    build: LayerBuilder,
    prefix: str,
    count: int,
    size: int,
    *,
    field: str = "moe_intermediate_size",
    stack_names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Experts:
    """Stored as two stacks of these names, as a stack for each projection, or else one by one.

    `field` is the config's name for `size`.
    """
    width = build.ranks.width(field, size)
    has_stacks = any(
        f"{prefix}.experts.{name}_proj.weight" in build.weights for name in ("gate", "up", "down")
    )

    def stack(name: str, rows: Dim, projections: Mapping[str, Dim], inputs: Dim) -> Weight:
        if f"{prefix}.{name}" in build.weights:
            return build.weights.stack(f"{prefix}.{name}", count, rows, inputs)
        if has_stacks:
            return build.stacks(f"{prefix}.experts", count, projections, inputs)
        names = (f"{prefix}.experts.{index}" for index in range(count))
        weights = [build.stacked(each, projections, inputs)[0] for each in names]
        build.require(fused.can_stack(weights), f"{prefix}.experts whose formats differ from one to another")
        return fused.stack(weights)

    gate_up = build.matrix(
        stack(stack_names[0], width + width, {"gate_proj": width, "up_proj": width}, build.hidden),
        gate=build.config.activation,
    )
    down = build.matrix(stack(stack_names[1], build.hidden, {"down_proj": build.hidden}, width))
    return Experts(gate_up, down, count)


@dataclass(frozen=True)
class MoE:
    router: Matrix
    routing: Routing
    experts: Experts
    number: int  # among the layers with experts
    shared: Mlp | None = None  # an expert that every row uses
    shared_gate: Matrix | None = None  # the logit of that one's weight, which otherwise is 1

    @classmethod
    def of(cls, build: LayerBuilder, router: Matrix, routing: Routing, experts: Experts) -> "MoE":
        """Checks the routing, and notes what a row reads."""
        top_k, groups = routing.top_k, routing.num_groups
        build.require(
            experts.count % groups == 0
            and routing.top_groups <= groups
            and (groups == 1 or experts.count >= 2 * groups),
            f"the best {routing.top_groups} of {groups} groups of {experts.count} experts; "
            "groups must be equal, and of 2 or more",
        )
        num_open = experts.count // groups * routing.top_groups
        build.require(
            top_k <= num_open,
            f"{top_k} experts for each token (num_experts_per_tok), of {num_open} to choose from",
        )
        build.expert_values += (
            3 * build.hidden * experts.gate_up.outputs * top_k * (1 - top_k / experts.count)
        )
        spec = RouteSpec(build.config.num_hidden_layers, top_k, experts.count)
        return cls(router, routing, experts, build.cache.add_routes(build.layer_index, spec))

    def __call__(
        self, ops: Ops, x: Tensor, context: ForwardContext, router_input: Tensor | None = None
    ) -> Tensor:
        logits = ops.linear(x if router_input is None else router_input, self.router)
        routes = ops.route(logits, self.routing, context.batch.token_ids, self._store(context))
        out = ops.experts(x, routes, self.experts)
        if self.shared and self.shared_gate:
            ops.inject(out, self.shared.own_part(ops, x), ops.linear(x, self.shared_gate), scale=1, gain=1)
        elif self.shared:
            ops.add(out, self.shared.own_part(ops, x))
        return context.all_reduce(ops, out)

    def _store(self, context: ForwardContext) -> RouteStore | None:
        if (group := context.route_group) is None:
            return None
        top_k, dtype = (
            self.routing.top_k,
            torch.uint8 if expert_bytes(self.experts.count) == 1 else torch.int16,
        )
        columns = context.pools[group].entries[0].view(dtype).narrow(1, self.number * top_k, top_k)
        return RouteStore(columns, context.batch.of_group(group))
