import pytest
import torch

from kvrelay_kernels.weights import DeltaRule
from support.batches import make_batch
from support.sides import assert_sides_agree


def run_layer(side, op, widths, state_width, make_rows=torch.randn):
    """Chunks with snapshots inside them, then chunks beside a decode row, then drafts and padding."""
    pool, outputs = side.put(torch.full((16, state_width + 5), torch.nan)), []
    forwards = [
        ([(0, 0, 1), (1, 0, 40), (2, 0, 2)], 0, {9: 8, 11: 9, 32: 10}),
        ([(0, 1, 2), (2, 2, 35), (1, 40, 43)], 1, {1: 11}),
        ([(1, 43, 46), (0, 2, 3), (3, 0, 1)], None, {0: 12, 1: 13, 4: -1}),
    ]
    for turn, (spans, num_decoding, targets) in enumerate(forwards):
        batch = make_batch(spans, turn)
        for row, state in targets.items():
            batch.state_targets[row] = state
        inputs = [side.activation(make_rows(len(batch.positions), width)) for width in widths]
        ops, batch = side.ops(batch, num_decoding)
        outputs.append(op(ops, *inputs, pool[:, 2:-3], batch))
    return *outputs, pool


@pytest.mark.parametrize(("width", "taps", "dilation"), [(37, 4, 1), (16, 4, 3), (520, 2, 1), (5, 1, 1)])
def test_the_convolution_and_its_states_match_the_reference(dtype, width, taps, dilation):
    def run(side):
        weight = side.put(torch.randn(taps, width))

        def conv(ops, x, *memory):
            return ops.conv(x, weight, dilation, *memory)

        return run_layer(side, conv, [width], (taps - 1) * dilation * width)

    assert_sides_agree(dtype, run)


def run_delta_rule(side, sizes, sigmoid, forget_scale, make_rows=torch.randn):
    key_heads, heads, key_dim, value_dim = sizes
    vectors = forget_scale * torch.rand(heads), torch.randn(heads), torch.randn(value_dim)
    rule = side.put(DeltaRule(*sizes, *vectors, 1e-4, sigmoid))

    def delta_rule(ops, qkv, rates, gates, *memory):
        return ops.delta_rule(qkv, rates, gates, rule, *memory)

    widths = [2 * key_heads * key_dim + heads * value_dim, 2 * heads, heads * value_dim]
    return run_layer(side, delta_rule, widths, heads * key_dim * value_dim, make_rows)


@pytest.mark.parametrize(
    ("sizes", "sigmoid", "forget_scale"), [((2, 4, 8, 12), True, 0.3), ((1, 1, 20, 40), False, 60)]
)
def test_the_delta_rule_and_its_states_match_the_reference(dtype, sizes, sigmoid, forget_scale):
    assert_sides_agree(dtype, lambda side: run_delta_rule(side, sizes, sigmoid, forget_scale))


def test_the_chunked_delta_rule_stays_exact_on_one_token_repeated():
    """Equal keys that are written in full are the worst case for the inverse."""

    def repeated(rows, width):
        return (torch.randn(1, width) + 4).repeat(rows, 1)

    assert_sides_agree(torch.float32, lambda side: run_delta_rule(side, (1, 1, 16, 16), True, 1e-3, repeated))
