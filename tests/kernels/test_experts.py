from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.fused import join_rows
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import SILU, Experts, Routing
from support.packed import random_packed
from support.routings import ROUTINGS


def run(backend, dtype, routing, rows=slice(None), count=18, formats=None):
    torch.manual_seed(0)
    x, logits = (
        torch.randn(500, 70)[rows].clone(),
        (2 * torch.randn(500, count)).round()[rows].clone(),
    )  # ties
    logits[:, 3] += 4  # one expert gets several blocks of rows
    gate_up, down = (torch.randn(count, 2 * 37, 70) / 8).to(dtype), (torch.randn(count, 70, 37) / 6).to(dtype)
    if formats:
        shapes = [(37, 70), (37, 70), (70, 37)]
        gate, up, down = (
            random_packed(name, count, *shape, ordered=name == "w4a16")
            for name, shape in zip(formats, shapes, strict=True)
        )
        gate_up = join_rows([gate, up])
    gate_up = backend.matrix(gate_up, torch.randn(count, 2 * 37) / 4, gated=True)
    down = backend.matrix(down, torch.randn(count, 70))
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


@pytest.mark.parametrize("formats", [("Q4_K", "Q4_K", "Q6_K"), ("w4a16", "Q5_0", "fp8"), ("w4a16",) * 3])
def test_packed_experts_match_the_reference(isa, formats):
    backends = NativeBackend(2, isa), ReferenceBackend()
    native, reference = (
        run(backend, torch.float32, Routing(4, True), formats=formats) for backend in backends
    )
    # A hidden value that differs in its last bit can be rounded the other way.
    assert (native - reference).norm() < 1e-4 * reference.norm()


@pytest.mark.parametrize(("threads", "rows"), [(1, 1), (2, 5), (3, 77)])
def test_a_rows_bits_depend_on_neither_batch_nor_threads(isa, dtype, threads, rows):
    whole = run(NativeBackend(1, isa), dtype, Routing(4, True))
    part = run(NativeBackend(threads, isa), dtype, Routing(4, True), slice(-rows, None))
    assert torch.equal(part, whole[-rows:])
