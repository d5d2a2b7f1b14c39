import itertools
from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.fused import join_rows
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.rounding import round_weight
from kvrelay_kernels.weights import IDENTITY, SILU, Activation
from support.packed import random_packed
from support.routings import ACTIVATIONS


def linear(backend, x, weight, bias=None, gated=False, exact=False, activation=IDENTITY):
    matrix = replace(backend.matrix(weight, bias, gated=gated, exact=exact), activation=activation)
    return backend.compile(lambda ops: ops.linear(x, matrix), len(x))(len(x)).clone()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 576, 960), (5, 7, 2), (13, 100, 66), (401, 72, 130)]
)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_matches_the_reference(isa, dtype, rows, inputs, outputs, gated, has_bias):
    x = torch.randn(rows, inputs).to(dtype).float()  # exact in dtype, so one tolerance serves both
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs) if has_bias else None
    torch.testing.assert_close(
        linear(NativeBackend(2, isa), x, weight, bias, gated),
        linear(ReferenceBackend(), x, weight, bias, gated),
        atol=2e-5,
        rtol=2e-5,
    )


@pytest.mark.parametrize("gated", [False, True])
def test_a_rows_bits_depend_on_neither_batch_nor_threads(isa, dtype, gated):
    assert_rows_keep_their_bits(isa, torch.randn(200, 1100).to(dtype), gated)


def assert_rows_keep_their_bits(isa, weight, gated):
    x = torch.randn(230, weight.shape[1])
    whole = linear(NativeBackend(1, isa), x, weight, gated=gated)
    for threads, rows in zip([1, 2, 3] * 4, [1, 2, 3, 4, 5, 6, 7, 11, 32, 49, 97, 229], strict=True):
        assert torch.equal(
            linear(NativeBackend(threads, isa), x[-rows:].clone(), weight, gated=gated), whole[-rows:]
        )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.function)
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_the_reference(isa, gated, activation):
    x, weight = torch.randn(9, 20) * torch.logspace(-2, 1, 9)[:, None], torch.randn(70, 20) / 4
    backends = NativeBackend(1, isa), ReferenceBackend()
    ours, expected = (linear(backend, x, weight, gated=gated, activation=activation) for backend in backends)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(ValueError, match="can't run the instruction set 'vax'"):
        NativeBackend(1, "vax")


INTEGER_FORMATS = [name for name, format in FORMATS.items() if not format.float_codes]
SHAPES = [(1, 576, 96, False), (3, 32, 2, True), (7, 300, 33, False), (201, 1100, 66, True)]


@pytest.mark.parametrize("name", FORMATS)
def test_exact_packed_weights_give_the_bits_of_their_float32_values(isa, name):
    for rows, inputs, outputs, gated in SHAPES:
        x, weight, bias = (
            torch.randn(rows, inputs),
            random_packed(name, outputs, inputs),
            torch.randn(outputs),
        )
        ours = linear(NativeBackend(2, isa), x, weight, bias, gated, exact=True)
        assert torch.equal(ours, linear(NativeBackend(1, isa), x, weight.unpacked(), bias, gated))


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_integer_products_match_the_reference_and_stay_near_the_exact_ones(isa, name):
    for ordered, (rows, inputs, outputs, gated) in itertools.product([False, True], SHAPES):
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        weight = random_packed(name, outputs, inputs, ordered=ordered)
        ours = linear(NativeBackend(2, isa), x, weight, bias, gated)
        torch.testing.assert_close(
            ours, linear(ReferenceBackend(), x, weight, bias, gated), atol=5e-5, rtol=5e-5
        )
    exact = linear(ReferenceBackend(), x, weight, bias, gated, exact=True)
    assert 0.001 < (ours - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("name", ["Q4_0", "Q2_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "int4", "int8", "w4a16"])
def test_a_rounded_rows_bits_depend_on_neither_batch_nor_threads(isa, name):
    assert_rows_keep_their_bits(isa, random_packed(name, 70, 600), gated=False)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize("byte", [0, 0x77, 0xFF])
def test_the_largest_integer_sums_do_not_overflow(isa, name, byte):
    weight = random_packed(name, 3, 512)
    weight.codes.fill_(byte)
    for x in (torch.ones(1, 512), -torch.ones(9, 512)):
        expected = x @ weight.unpacked().T
        torch.testing.assert_close(linear(NativeBackend(1, isa), x, weight), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_rounding_keeps_extreme_rows_and_hides_no_nan(isa, name):
    x = torch.tensor([1e30, -1.0, 1e-20, 0.0, 1.0, 1.0])[:, None].repeat(1, 4096)
    x[4, 77], x[5, 4000] = torch.nan, torch.inf
    weight = torch.ones(3, 4096)
    weight[2, 9] = torch.nan
    out = linear(NativeBackend(1, isa), x, round_weight(weight, FORMATS[name]))
    torch.testing.assert_close(out[:4, :2], 4096 * x[:4, :2], atol=0, rtol=1e-3)
    assert not out[4:].isfinite().any()
    assert out[:, 2].isnan().all()


@pytest.mark.parametrize(("name", "error"), [("int8", 0.007), ("int4", 0.09)])
def test_rounded_weights_stay_near_their_originals(name, error):
    weight = torch.randn(3, 900, 200) * torch.logspace(-3, 1, 900)[:, None]
    weight[0, 0] = 0
    rounded = round_weight(weight, FORMATS[name]).unpacked()
    assert 0 < (rounded - weight).norm() < error * weight.norm()
    assert not rounded[0, 0].any()


@pytest.mark.parametrize(
    "activation", [SILU, Activation("clamped_silu", 0.5, 1.7, 1)], ids=lambda each: each.function
)
@pytest.mark.parametrize("gated", [False, True])
def test_the_parts_of_a_product_may_differ_in_format(isa, gated, activation):
    parts = [
        random_packed("Q4_K", 37, 256),
        torch.randn(3, 256) / 16,
        random_packed("Q6_K", 40, 256, ordered=True),
    ]
    x, weight, bias = torch.randn(9, 256), join_rows(parts), torch.randn(80)
    backends = NativeBackend(2, isa), ReferenceBackend()
    ours, expected = (linear(backend, x, weight, bias, gated, activation=activation) for backend in backends)
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_table_gives_its_rows(isa, name):
    weight, backend = random_packed(name, 70, 600, ordered=name == "w4a16"), NativeBackend(1, isa)
    table, token_ids = backend.matrix(weight), torch.tensor([69, 0, 31, 32, 17], dtype=torch.int32)
    rows = backend.compile(lambda ops: ops.embed(table, token_ids), 5)(5)
    assert torch.equal(rows, weight.unpacked()[token_ids])
