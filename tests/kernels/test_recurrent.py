import pytest
import torch

from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import DeltaRule
from support.batches import make_batch

LENGTHS = [2, 45, 19]


class Layer:
    """One recurrent op, on a pool of states that starts out as NaN."""

    def __init__(self, backend, kind, *sizes):
        torch.manual_seed(1)
        if kind == "conv":
            width, taps, dilation = sizes
            weight, widths, state_width = torch.randn(taps, width), [width], (taps - 1) * dilation * width
            self.op = lambda ops, x, *memory: ops.conv(x, weight, dilation, *memory)
        else:
            key_heads, heads, key_dim, value_dim, sigmoid = sizes
            vectors = torch.rand(heads) / 3, torch.randn(heads), torch.randn(value_dim)
            rule = DeltaRule(key_heads, heads, key_dim, value_dim, *vectors, 1e-4, sigmoid)
            widths = [2 * key_heads * key_dim + heads * value_dim, 2 * heads, heads * value_dim]
            state_width = heads * key_dim * value_dim
            self.op = lambda ops, qkv, rates, gates, *memory: ops.delta_rule(qkv, rates, gates, rule, *memory)
        self.inputs = [[torch.randn(length, width) for length in LENGTHS] for width in widths]
        self.backend, self.pool = backend, torch.full((9, state_width + 5), torch.nan)

    def forward(self, spans, turn=0, also_save=None):
        batch = make_batch(spans, turn)
        for row, state in (also_save or {}).items():
            batch.state_targets[row] = state
        inputs = [
            torch.cat([own[sequence][start:end] for sequence, start, end in spans]) for own in self.inputs
        ]
        run = self.backend.compile(
            lambda ops: self.op(ops, *inputs, self.pool[:, 2:-3], batch), len(inputs[0])
        )
        return run(len(inputs[0])).clone()


KINDS = [
    ("conv", 37, 4, 1),
    ("conv", 16, 4, 3),
    ("conv", 5, 1, 1),
    ("delta", 2, 6, 8, 8, True),
    ("delta", 1, 2, 20, 150, False),
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_outputs_and_states_match_the_reference(isa, kind):
    def run(backend):
        layer = Layer(backend, *kind)
        first = layer.forward([(0, 0, 1), (1, 0, 30), (2, 0, 2)], also_save={8: 6})
        return (
            first,
            layer.forward([(2, 2, 19), (0, 1, 2), (1, 30, 45)], 1, also_save={0: 7, 1: 8}),
            layer.pool,
        )

    native, reference = run(NativeBackend(2, isa)), run(ReferenceBackend())
    torch.testing.assert_close(native, reference, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 3)])
def test_bits_depend_on_neither_chunks_nor_threads_nor_where_a_state_is_saved(isa, kind, chunk, threads):
    whole, cut = Layer(NativeBackend(1, isa), *kind), Layer(NativeBackend(threads, isa), *kind)
    expected, pieces = whole.forward([(1, 0, 45)], also_save={13: 8}), []
    for turn, start in enumerate(range(0, 45, chunk)):
        if start == 14:
            assert torch.equal(cut.pool[2 + turn % 2, 2:-3], whole.pool[8, 2:-3])
        pieces.append(cut.forward([(1, start, min(start + chunk, 45))], turn))
    assert torch.equal(torch.cat(pieces), expected)


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]], ids=str)
def test_a_state_outside_the_pool_raises_instead_of_writing(isa, kind):
    with pytest.raises(IndexError, match="a state is outside its pool"):
        Layer(NativeBackend(1, isa), *kind).forward([(0, 0, 2)], also_save={0: 9})
