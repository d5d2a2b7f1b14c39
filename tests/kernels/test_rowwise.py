import pytest
import torch

from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend


def embed(backend, weight, token_ids):
    table, ids = backend.matrix(weight), torch.tensor(token_ids, dtype=torch.int32)
    return backend.compile(lambda ops: ops.embed(table, ids), len(ids))(len(ids))


def test_embedding_rows_come_back_exactly_from_a_packed_matrix(isa, dtype):
    weight, token_ids = torch.randn(77, 37).to(dtype), [0, 76, 5, 5, 63, 64] * 7
    assert torch.equal(embed(NativeBackend(2, isa), weight, token_ids), weight[token_ids].float())


@pytest.mark.parametrize("token_id", [-1, 77])
def test_an_id_outside_the_table_raises_instead_of_reading(isa, token_id):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        embed(NativeBackend(1, isa), torch.randn(77, 8), [token_id])


@pytest.mark.parametrize("width", [3, 64, 577])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_rms_norm_matches_the_reference(isa, width, has_update):
    start, weight = torch.randn(35, width) * 10, torch.randn(width)
    update = torch.randn(35, width) if has_update else None

    def run(backend):
        residual = start.clone()
        return residual, backend.compile(lambda ops: ops.add_rms_norm(residual, update, weight, 1e-2), 35)(35)

    torch.testing.assert_close(run(NativeBackend(2, isa)), run(ReferenceBackend()))


@pytest.mark.parametrize(
    "op",
    [
        lambda ops, wide, other, narrow, logits: ops.add(wide, other) or wide,
        lambda ops, wide, other, narrow, logits: ops.multiply(wide, other) or wide,
        lambda ops, wide, other, narrow, logits: ops.scale(wide, 0.3) or wide,
        lambda ops, wide, other, narrow, logits: ops.silu(wide, 0.25),
        lambda ops, wide, other, narrow, logits: ops.repeat(narrow, 3),
        lambda ops, wide, other, narrow, logits: ops.gate(wide, other),
        lambda ops, wide, other, narrow, logits: ops.gate(wide, other, 3),
        lambda ops, wide, other, narrow, logits: ops.inject(wide, narrow, logits, 0.3, 2) or wide,
        lambda ops, wide, other, narrow, logits: ops.match_gate(wide, other, narrow),
        lambda ops, wide, other, narrow, logits: ops.add_rms_norm(wide, None, other[1], 1e-3, 3),
    ],
)
def test_ops_on_streams_match_the_reference(isa, op):
    inputs = [3 * torch.randn(35, width) for width in (3 * 21, 3 * 21, 21, 3)]
    inputs[1][0] = 0

    def run(backend):
        own = [tensor.clone() for tensor in inputs]
        return backend.compile(lambda ops: op(ops, *own), 35)(35)

    torch.testing.assert_close(run(NativeBackend(2, isa)), run(ReferenceBackend()))
