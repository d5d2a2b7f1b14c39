from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import IDENTITY
from support.packed import random_packed
from support.routings import ACTIVATIONS


def linear(backend, x, weight, bias=None, gated=False, quantized=False, activation=IDENTITY):
    matrix = replace(backend.matrix(weight, bias, gated=gated, quantized=quantized), activation=activation)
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


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 960), (5, 7, 2), (401, 200, 130)])
@pytest.mark.parametrize("gated", [False, True])
def test_int8_matches_the_reference_and_stays_near_the_weights(isa, rows, inputs, outputs, gated):
    x, bias = torch.randn(rows, inputs), torch.randn(outputs)
    weight = torch.randn(outputs, inputs) / inputs**0.5
    weight[0] = 0
    ours = linear(NativeBackend(2, isa), x, weight, bias, gated, quantized=True)
    expected = linear(ReferenceBackend(), x, weight, bias, gated, quantized=True)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    exact = linear(ReferenceBackend(), x, weight, bias, gated)
    assert 0 < (ours - exact).norm() < 0.02 * exact.norm()


def test_int8_sums_neither_overflow_nor_hide_a_nan(isa):
    x = torch.tensor([1e30, -1.0, 1e-20, 0.0, 1.0, 1.0])[:, None].repeat(1, 4096)
    x[4, 77], x[5, 4000] = torch.nan, torch.inf
    out = linear(NativeBackend(1, isa), x, torch.ones(3, 4096), quantized=True)
    torch.testing.assert_close(out[:4], 4096 * x[:4, :3], atol=0, rtol=1e-5)
    assert out[4:].isnan().all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_rows_bits_depend_on_neither_batch_nor_threads(isa, dtype, gated, quantized):
    x, weight = torch.randn(230, 1100), torch.randn(200, 1100).to(dtype)
    whole = linear(NativeBackend(1, isa), x, weight, gated=gated, quantized=quantized)
    for threads, rows in zip([1, 2, 3] * 4, [1, 2, 3, 4, 5, 6, 7, 11, 32, 49, 97, 229], strict=True):
        part = linear(
            NativeBackend(threads, isa), x[-rows:].clone(), weight, gated=gated, quantized=quantized
        )
        assert torch.equal(part, whole[-rows:])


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


@pytest.mark.parametrize("packing", ["fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gated"), [(1, 576, 960, False), (7, 32, 2, True), (401, 224, 130, True)]
)
def test_packed_weights_give_the_bits_of_their_float32_values(isa, packing, rows, inputs, outputs, gated):
    x, weight, bias, backend = (
        torch.randn(rows, inputs),
        random_packed(packing, outputs, inputs),
        torch.randn(outputs),
        NativeBackend(2, isa),
    )
    matrix = backend.packed_matrix(weight, bias, gated=gated)
    ours = backend.compile(lambda ops: ops.linear(x, matrix), rows)(rows)
    assert torch.equal(ours, linear(NativeBackend(1, isa), x, weight.unpacked(), bias, gated))
