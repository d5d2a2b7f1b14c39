from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import SILU, Experts, Routing
from support.routings import ROUTINGS


def run(backend, dtype, routing, rows=slice(None), count=18, quantized=False):
    torch.manual_seed(0)
    x, logits = (
        torch.randn(500, 70)[rows].clone(),
        (2 * torch.randn(500, count)).round()[rows].clone(),
    )  # ties
    logits[:, 3] += 4  # one expert gets several blocks of rows
    gate_up, down = (torch.randn(count, 2 * 37, 70) / 8).to(dtype), (torch.randn(count, 70, 37) / 6).to(dtype)
    gate_up = backend.matrix(gate_up, torch.randn(count, 2 * 37) / 4, gated=True, quantized=quantized)
    down = backend.matrix(down, torch.randn(count, 70), quantized=quantized)
    experts = Experts(replace(gate_up, activation=SILU), down, count)
    return backend.compile(lambda ops: ops.experts(x, ops.route(logits, routing), experts), len(x))(
        len(x)
    ).clone()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts_match_the_reference(isa, dtype, routing):
    native, reference = (
        run(b, dtype, ROUTINGS[routing]) for b in (NativeBackend(2, isa), ReferenceBackend())
    )
    tolerance = 2e-5 if dtype is torch.float32 else 5e-2
    torch.testing.assert_close(native, reference, atol=tolerance, rtol=tolerance)


def test_int8_experts_match_the_reference(isa):
    backends = NativeBackend(2, isa), ReferenceBackend()
    native, reference = (
        run(backend, torch.float32, Routing(4, True), quantized=True) for backend in backends
    )
    torch.testing.assert_close(native, reference, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("threads", "rows"), [(1, 1), (2, 5), (3, 77)])
def test_a_rows_bits_depend_on_neither_batch_nor_threads(isa, dtype, threads, rows):
    whole = run(NativeBackend(1, isa), dtype, Routing(4, True))
    part = run(NativeBackend(threads, isa), dtype, Routing(4, True), slice(-rows, None))
    assert torch.equal(part, whole[-rows:])
