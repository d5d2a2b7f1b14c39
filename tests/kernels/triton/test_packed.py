"""Packed weights on the Triton back end, against `Packed.unpacked()`."""

from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.formats import CHUNK, FORMATS
from kvrelay_kernels.fused import join_rows
from kvrelay_kernels.weights import SILU, Experts, Routing
from support.batches import make_batch
from support.packed import random_packed
from support.sides import TritonSide, assert_sides_agree


def assert_unpacks_exactly(weight):
    """As a table with every row looked up, and one before and after them; and as a matrix."""
    side, expected = TritonSide(torch.float32), weight.unpacked()
    table, token_ids = side.backend.matrix(weight), torch.arange(len(weight) + 2, dtype=torch.int32)
    rows = side.rows(len(token_ids)).embed(table, side.put(token_ids), first=1).cpu()
    torch.testing.assert_close(rows[1:-1], expected, rtol=1e-6, atol=1e-7)  # a GPU fuses the last two steps
    assert not rows[[0, -1]].any()
    x = torch.randn(3, weight.inputs)
    logits = side.backend.logits(side.put(x), table).cpu()
    torch.testing.assert_close(logits, x @ expected.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_unpacked_as_it_is_defined(name):
    """The last block is not whole."""
    torch.manual_seed(0)
    assert_unpacks_exactly(random_packed(name, 2, 296))


@pytest.mark.parametrize("name", ["Q2_K", "Q5_K", "nvfp4", "fp8", "w4a16_with_zeros"])
def test_blocks_that_ranks_have_cut_are_too(name):
    torch.manual_seed(0)
    weight = random_packed(name, 2, 512).columns(torch.arange(7 * CHUNK, 10 * CHUNK))
    assert weight.format.block == CHUNK
    assert_unpacks_exactly(weight)


def test_columns_in_another_order_are_too():
    torch.manual_seed(0)
    assert_unpacks_exactly(random_packed("w4a16", 2, 296, ordered=True))


def weight_of(side, kinds, *shape):
    """So many rows of each kind: plain, or a format, with a star if its columns are in another order."""
    return join_rows(
        [
            (torch.randn(shape) / shape[-1] ** 0.5).to(side.dtype)
            if kind == "plain"
            else random_packed(kind.rstrip("*"), *shape, ordered=kind.endswith("*"))
            for kind in kinds.split()
        ]
    )


@pytest.mark.parametrize("kinds", ["Q4_K Q4_K", "Q3_K plain w4a16* fp8"])
def test_a_gated_product_of_any_parts_matches_the_reference(dtype, kinds):
    def run(side):
        weight = weight_of(side, kinds, 35, 160)
        matrix = side.backend.matrix(weight, torch.randn(len(weight)), gated=True, exact=True)
        return [side.rows(19).linear(side.activation(torch.randn(19, 160)), replace(matrix, activation=SILU))]

    assert_sides_agree(dtype, run)


def test_decode_rows_that_divide_a_products_inputs_match_the_reference(dtype):
    """Three splits, of unequal length, of which one adds the bias. They begin inside blocks."""

    def run(side):
        matrix = side.backend.matrix(random_packed("Q6_K", 9, 1584), torch.randn(9), exact=True)
        ops, _ = side.ops(make_batch([(0, 0, 1), (1, 0, 1), (2, 0, 1)]), None)
        return [ops.linear(side.activation(torch.randn(3, 1584)), matrix)]

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize(
    ("gate_up", "down"),
    [("MXFP4 MXFP4", "Q5_K"), ("w4a16_with_zeros* int4", "w4a16*"), ("plain nvfp4", "F16")],
)
def test_experts_of_any_parts_match_the_reference(dtype, gate_up, down):
    def run(side):
        first, second = weight_of(side, gate_up, 3, 40, 96), weight_of(side, down, 3, 96, 40)
        experts = Experts(
            replace(side.backend.matrix(first, torch.randn(3, 80), gated=True, exact=True), activation=SILU),
            side.backend.matrix(second, torch.randn(3, 96), exact=True),
            3,
        )
        ops, x, logits = side.rows(5), side.activation(torch.randn(5, 96)), side.activation(torch.randn(5, 3))
        return [ops.experts(x, ops.route(logits, Routing(2, True)), experts)]

    assert_sides_agree(dtype, run)
