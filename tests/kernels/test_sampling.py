import itertools

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.race import race_draw
from kvrelay_kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize("vocab_size", [5, 1003, 4096])
def test_samples_match_the_reference(isa, vocab_size):
    grid = itertools.product(
        [0, 1e-9, 0.7, 5], [0, 1, 4, 2000], [1, 0.9, 1e-9], [0, 0.1, 1], [0, 0.83, race_draw(7)]
    )
    settings = np.array(list(grid), np.float64)
    logits = 3 * torch.randn(len(settings), vocab_size)
    logits[:, 0] = -torch.inf
    expected = ReferenceBackend().sample(logits.clone(), settings).tolist()
    assert NativeBackend(2, isa).sample(logits, settings).tolist() == expected


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1, 0), (7, 1, 0), (0, 0.6, 0), (0, 1, 0.2), (20, 0.8, 0.05)]
)
def test_draws_follow_the_distribution_that_transformers_gives(isa, top_k, top_p, min_p):
    logits, num_draws = 2 * torch.randn(1, 100), 5000
    scores = logits / 0.8
    for warper in (TopKLogitsWarper(top_k or 100), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    settings = np.array([(0.8, top_k, top_p, min_p, (i + 0.5) / num_draws) for i in range(num_draws)])
    drawn = NativeBackend(2, isa).sample(logits.repeat(num_draws, 1), settings)
    shares = drawn.bincount(minlength=100) / num_draws
    torch.testing.assert_close(shares, scores.softmax(1)[0], atol=1.1 / num_draws, rtol=0)

    settings[:, 4] = [race_draw(key) for key in range(num_draws)]  # neighbouring keys are the hardest case
    counts = NativeBackend(2, isa).sample(logits.repeat(num_draws, 1), settings).bincount(minlength=100)
    expected = num_draws * scores.softmax(1)[0]
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2 * (expected > 0)).all()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("row", [[1, torch.nan, 2], [1, torch.inf, 2], [-torch.inf] * 3])
def test_logits_with_no_distribution_give_no_token(isa, temperature, row):
    settings = np.array([(temperature, 0, 1, 0, 0.5)] * 2, np.float64)
    assert NativeBackend(1, isa).sample(torch.tensor([row, [0.0, 99, 0]]), settings).tolist() == [-1, 1]


@pytest.mark.parametrize("num_top", [0, 1, 20])
def test_scores_match_the_reference_ties_included(isa, num_top):
    logits, token_ids = (4 * torch.randn(9, 1003)).round(), list(range(994, 1003))
    ids, logprobs = NativeBackend(2, isa).score(logits, token_ids, num_top)
    expected_ids, expected_logprobs = ReferenceBackend().score(logits, token_ids, num_top)
    assert ids.tolist() == expected_ids.tolist()
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-5)
