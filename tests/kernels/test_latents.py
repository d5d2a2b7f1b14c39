"""The native kernels of latent attention, grouped products and mixed streams."""

from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.fused import join_rows
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import StreamMixing
from support.latents import LatentLayer, Shape
from support.packed import random_packed

SHAPES = {
    "latents": Shape(20, 576, 512),
    "all entries": Shape(3, 22, 22, window=40, ratio=2, interleaved=False),
    "chosen entries": Shape(16, 32, 32, window=9, ratio=2, num_chosen=260),
}
START = 524  # past the first block of keys and of entries


def run(backend, shape, dtype, *turns):
    """The first sequence's rows from START on. The earlier ones are only stored."""
    layer, outputs = LatentLayer(shape, dtype), []
    for turn, spans in enumerate([[(0, 0, START), (1, 0, 1)], *turns]):
        batch, rows = layer.batch(spans, turn)

        def forward(ops, turn=turn, batch=batch, rows=rows):
            return layer.forward(ops, batch, rows) if turn else (layer.store(ops, batch, rows), rows[0])[1]

        outputs.append(
            backend.compile(forward, len(rows[0]))(len(rows[0]))[: spans[0][2] - spans[0][1]].clone()
        )
    return torch.cat(outputs[1:])


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_attention_matches_the_reference_with_the_same_bits_in_any_batch(isa, dtype, shape, references):
    whole = [(0, START, START + 12), (1, 1, 12)]
    if (shape, dtype) not in references:
        references[shape, dtype] = run(ReferenceBackend(), shape, dtype, whole)
    native, tolerance = (
        run(NativeBackend(1, isa), shape, dtype, whole),
        2e-5 if dtype is torch.float32 else 3e-2,
    )
    torch.testing.assert_close(native, references[shape, dtype], atol=tolerance, rtol=tolerance)
    pieces = ([(0, START + start, START + end)] for start, end in ((0, 1), (1, 4), (4, 5), (5, 12)))
    assert torch.equal(run(NativeBackend(3, isa), shape, dtype, *pieces), native)


def assert_backends_agree(isa, forward, rows):
    native, reference = (
        backend.compile(forward(backend), rows)(rows)
        for backend in (NativeBackend(2, isa), ReferenceBackend())
    )
    torch.testing.assert_close(native, reference, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 210])
def test_each_group_has_its_own_matrix_in_any_format(isa, rows):
    weight = join_rows(
        [torch.randn(3, 5, 70), random_packed("fp8", 3, 37, 70), random_packed("Q8_0", 3, 9, 70)]
    )
    x, bias = torch.randn(rows, 3 * 70), torch.randn(3, 51)

    def forward(backend):
        matrix = replace(backend.matrix(weight, bias), num_groups=3)
        return lambda ops: ops.join_heads(ops.linear(x, matrix), x, 3)

    assert_backends_agree(isa, forward, rows)


@pytest.mark.parametrize("mixing", [StreamMixing(4, 1e-6, 20), StreamMixing(3, 0.1, 1)], ids=str)
def test_streams_match_the_reference(isa, mixing):
    count = mixing.num_streams
    given, logits, update = (
        torch.randn(33, count * 21),
        3 * torch.randn(33, count * (2 + count)),
        torch.randn(33, 21),
    )

    def forward(ops):
        streams = copies.pop()
        ops.mix_streams(streams, logits, mixing, update)
        return ops.join_heads(streams, ops.read_streams(streams, logits, mixing), 1)

    copies = [given.clone() for _ in range(3)]  # native ops are recorded twice
    assert_backends_agree(isa, lambda _: forward, 33)
