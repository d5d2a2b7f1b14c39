from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.interface import RouteStore
from kvrelay_kernels.weights import SILU, Experts, Routing
from support.batches import make_batch
from support.routings import ACTIVATIONS, ROUTINGS
from support.sides import TritonSide, assert_sides_agree

OPS = {
    "add": lambda ops, total, wide, other, narrow, logits, weight: ops.add(total, wide),
    "multiply": lambda ops, total, wide, other, narrow, logits, weight: ops.multiply(total, wide),
    "scale": lambda ops, total, wide, other, narrow, logits, weight: ops.scale(total, 0.3),
    "silu": lambda ops, total, wide, other, narrow, logits, weight: ops.silu(wide, 0.25),
    "repeat": lambda ops, total, wide, other, narrow, logits, weight: ops.repeat(narrow, 3),
    "gate": lambda ops, total, wide, other, narrow, logits, weight: ops.gate(wide, other),
    "blend": lambda ops, total, wide, other, narrow, logits, weight: ops.gate(wide, other, 3),
    "inject": lambda ops, total, wide, other, narrow, logits, weight: ops.inject(
        total, narrow, logits, 0.3, 2
    ),
    "match": lambda ops, total, wide, other, narrow, logits, weight: ops.match_gate(wide, other, narrow),
    "norm": lambda ops, total, wide, other, narrow, logits, weight: ops.add_rms_norm(
        total, wide, weight, 0.1
    ),
    "streams": lambda ops, total, wide, other, narrow, logits, weight: ops.add_rms_norm(
        total, None, weight, 0.1, 3
    ),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("rows", "width"), [(35, 21), (2, 700)])
def test_ops_on_rows_match_the_reference(dtype, name, rows, width):
    def run(side):
        inputs = [side.activation(3 * torch.randn(rows, size)) for size in (3 * width, 3 * width, width, 3)]
        inputs[1][0] = 0
        total, weight = side.put(10 * torch.randn(rows, 3 * width)), side.put(torch.randn(3 * width))
        out = OPS[name](side.rows(rows), total, *inputs, weight)
        return [total] if out is None else [total, out]

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.function)
@pytest.mark.parametrize("gated", [False, True])
def test_embedding_and_linear_match_the_reference(dtype, gated, activation):
    def run(side):
        table = side.backend.matrix(torch.randn(77, 37).to(dtype))
        matrix = side.backend.matrix((torch.randn(66, 37) / 6).to(dtype), torch.randn(66), gated=gated)
        matrix = replace(matrix, activation=activation)
        ops, batch = side.ops(make_batch([(0, 70, 77), (1, 0, 30)]))
        return ops.embed(table, batch.token_ids), ops.linear(side.activation(torch.randn(37, 37)), matrix)

    assert_sides_agree(dtype, run)


def mix(side, logits, routing, num_decoding):
    gate_up = side.backend.matrix(
        (torch.randn(18, 74, 70) / 8).to(side.dtype), torch.randn(18, 74), gated=True
    )
    down = side.backend.matrix((torch.randn(18, 70, 37) / 6).to(side.dtype), torch.randn(18, 70))
    ops, _ = side.ops(make_batch([(0, 0, len(logits))]), num_decoding)
    x, routes = (
        side.activation(torch.randn(len(logits), 70)),
        ops.route(side.activation(logits), side.put(routing)),
    )
    return ops.experts(x, routes, Experts(replace(gate_up, activation=SILU), down, 18))


@pytest.mark.parametrize(
    ("rows", "routing", "num_decoding"),
    [
        (1, "one", None),
        (19, "normalized", None),
        (2, "all", None),
        (5, "sigmoid", None),
        (3, "sqrtsoftplus", None),
        (210, "grouped", 0),
    ],
)
def test_experts_match_the_reference_ties_included(dtype, rows, routing, num_decoding):
    def run(side):
        logits = torch.randn(rows, 18).round()
        logits[:, [1, 3]] += torch.tensor([-9, 3])  # one idle, and one busy
        return [mix(side, logits, ROUTINGS[routing], num_decoding)]

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize("routing", ["normalized", "grouped"])
def test_a_row_of_nan_routes_within_the_experts_and_spoils_no_other(routing):
    logits = torch.randn(3, 18)
    logits[1] = torch.nan
    out = mix(TritonSide(torch.float32), logits, ROUTINGS[routing], None)
    assert out.isnan().sum(1).tolist() == [0, 70, 0]


def test_routes_are_stored_in_their_own_slots_and_columns():
    """Past 255, from scores and from a table."""

    def run(side):
        batch = make_batch([(0, 0, 5)], pages=torch.tensor([[6, 2, -1, 3, 0]]))
        ops, batch = side.ops(batch)
        pool, logits = side.put(torch.full((8, 7), -7, dtype=torch.int16)), torch.randn(5, 300)
        logits[:, 290] += 9
        table = torch.randint(300, (5, 3), dtype=torch.int32)
        for first, routing in ((1, Routing(3, True)), (4, Routing(3, True, table=table))):
            store = RouteStore(pool[:, first : first + 3], batch)
            ops.route(side.activation(logits), side.put(routing), batch.token_ids, store)
        assert pool[:, 1].tolist() == [290, -7, 290, 290, -7, -7, 290, -7]
        return [pool]

    assert_sides_agree(torch.float32, run)
