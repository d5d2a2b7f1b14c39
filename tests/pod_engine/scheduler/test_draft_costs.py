import random

import pytest

from pod_engine.scheduler.acceptance import Acceptance
from pod_engine.scheduler.draft_costs import DraftCosts


@pytest.mark.parametrize(("row_cost", "forward_cost"), [(0.03, 0.02), (0.5, 0.4)])
def test_costs_follow_noisy_steps_and_ignore_a_stall(row_cost, forward_cost):
    costs, draws = DraftCosts(0.125), random.Random(0)
    for step in range(600):
        num_drafts, noise = draws.randrange(5), draws.uniform(0.09, 0.11) * (100 if step == 580 else 1)
        for _ in range(num_drafts):
            costs.record_drafter(noise * forward_cost, is_guess=True)
        costs.record_step(noise * (1 + num_drafts * (row_cost + forward_cost)), 1 + num_drafts, 0)
    assert costs.step(5) == pytest.approx(1 + 4 * row_cost, rel=0.15)
    assert costs.step(1, 1) == pytest.approx(1 + forward_cost, rel=0.15)


def test_a_request_starts_from_its_pod_and_a_drafter_that_was_given_up_is_tried_again():
    pod = Acceptance()
    for index in range(300):
        Acceptance(pod).record(0.9, is_right=index % 10 == 0)
    request = Acceptance(pod)
    assert request.chance(0.9) == pytest.approx(0.13, abs=0.03)
    assert request.usual_chance < 0.15 < request.chance(0.1)
    for _ in range(2000):
        request.fade()
    assert request.usual_chance > 0.6
