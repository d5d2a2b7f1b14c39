"""What short prompts don't reach of the latent kernels: keys that are dealt out, and V4's largest entries."""

import pytest
import torch

from support.latents import LatentLayer, Shape
from support.sides import HAS_GPU, assert_sides_agree

SHAPES = {
    "latents": Shape(18, 40, 32, interleaved=False),
    "all entries": Shape(2, 22, 22, window=9, ratio=8),
    "entries of more tokens than values": Shape(2, 22, 22, window=9, ratio=128),
    "chosen entries": Shape(2, 16, 16, window=9, ratio=4, num_chosen=5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + HAS_GPU], ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_decode_row_beside_a_chunk_matches_the_reference(shape, dtype):
    start = max(32, 2 * shape.ratio) - 1 if shape.ratio else 270  # the decode row finishes an entry

    def run(side):
        layer = LatentLayer(shape, dtype, side.put)
        turns = [
            [(0, 0, start), (1, 0, 3)],
            [(0, start, start + 1), (1, 3, 9)],
            [(0, start + 1, start + 2), (1, 9, 10)],
        ]
        for turn, spans in enumerate(turns):
            batch, rows = layer.batch(spans, turn)
            (ops, batch), rows = side.ops(batch, [0, 1, None][turn]), [*map(side.activation, rows)]
            if turn:
                yield layer.forward(ops, batch, rows)
            else:
                layer.store(ops, batch, rows)

    assert_sides_agree(dtype, run)
