import random

import pytest

from pod_engine.execution.step_cost import StepCost


def test_it_tells_a_steps_rows_and_tokens_from_its_fixed_cost():
    cost, draws = StepCost(), random.Random(0)
    for _ in range(500):
        num_rows, num_prefill = draws.choice([1, 2, 8, 16]), draws.choice([0, 0, 3, 200])
        cost.record(20 + 3 * (num_rows - 1) + 0.5 * num_prefill, num_rows, num_prefill)
    assert (cost.step.reported, cost.row.reported, cost.token.reported) == pytest.approx(
        (20, 3, 0.5), rel=0.11
    )


def test_one_frozen_step_moves_the_estimate_little_and_a_lasting_change_is_followed():
    cost = StepCost()
    for elapsed_ms in [64] * 10 + [4000]:
        cost.record(elapsed_ms, 0, 64)
    assert cost.token.value < 2
    for _ in range(30):
        cost.record(640, 0, 64)
    assert 9 < cost.token.value < 10
