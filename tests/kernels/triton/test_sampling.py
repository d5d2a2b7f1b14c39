import numpy as np
import pytest
import torch

from kvrelay_kernels.race import race_draw
from support.sides import ReferenceSide, TritonSide, assert_sides_agree

# Temperature, top-k, top-p, min-p and the draw.
SETTINGS = [
    (0, 0, 1, 0, 0),
    (0.7, 0, 1, 0, 0),
    (5, 0, 1, 0, 0.83),
    (1e-9, 0, 1, 0, 0.5),
    (5, 4, 1, 0, 0.99),
    (2, 2000, 0.9, 0, 0.97),
    (2, 0, 0.6, 0, 0.31),
    (1, 0, 1e-9, 0, 0.9),
    (3, 0, 1, 0.1, 0.83),
    (3, 50, 0.8, 0.05, 0.6),
    (3, 0, 1, 1, 0.6),
    (5, 0, 1, 0, race_draw(2**32 - 1)),
    (3, 50, 0.8, 0.05, race_draw(0)),
]


def on_both(call, logits):
    results = []
    for side in (TritonSide(torch.float32), ReferenceSide(torch.float32)):
        results.append(call(side.backend, side.put(logits)))
        side.backend.wait()
    return results


@pytest.mark.parametrize(("vocab_size", "shift"), [(5, 0), (1003, -30), (9000, 0)])
def test_samples_match_the_reference_ties_included(vocab_size, shift):
    torch.manual_seed(0)
    logits = (12 * torch.randn(len(SETTINGS), vocab_size)).round() / 4 + shift
    logits[:, :2] = -torch.inf
    ours, expected = on_both(lambda backend, own: backend.sample(own, np.array(SETTINGS)), logits)
    assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_with_no_distribution_give_no_token(temperature):
    logits = torch.tensor(
        [[1, torch.nan, 2], [1, torch.inf, 2], [-torch.inf] * 3, [torch.nan] * 3, [0, 99, 0]]
    )

    def sample_and_score(backend, own):
        token_ids = backend.sample(own, np.array([(temperature, 0, 1, 0, 0.5)] * 5))
        return token_ids, backend.score(own, token_ids, 2)[0]

    (token_ids, scored_ids), _ = on_both(sample_and_score, logits)
    assert token_ids.tolist() == [-1, -1, -1, -1, 1]
    assert scored_ids[4].tolist() == [1, 1, 0]


@pytest.mark.parametrize(("vocab_size", "num_top"), [(1003, 0), (20, 20), (9000, 3)])
def test_scores_match_the_reference_ties_included(vocab_size, num_top):
    torch.manual_seed(0)
    logits = (2 * torch.randn(3, vocab_size)).round()
    logits[:, 5:8] = -torch.inf
    ours, expected = on_both(lambda backend, own: backend.score(own, [0, 6, vocab_size - 1], num_top), logits)
    assert ours[0].tolist() == expected[0].tolist()
    torch.testing.assert_close(ours[1], expected[1])


def test_edits_and_masks_match_the_reference():
    def run(side):
        random, logits = np.random.default_rng(0), side.put(torch.randn(3, 1203))
        cells = random.integers(0, logits.numel(), 2000)  # with repeats
        side.backend.edit(logits, cells, np.stack([1 + cells % 3, cells % 5 - 2]).astype(np.float32))
        side.backend.forbid(logits, {row: random.random(1203) < 0.5 for row in (2, 0)})
        picked = side.backend.pick_rows(logits, [2, 1, 1, 0])
        side.backend.wait()
        return [picked]

    assert_sides_agree(torch.float32, run)
