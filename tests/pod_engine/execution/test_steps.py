"""Steps that are planned during the one before. The random runs of the scheduler have them too."""

import pytest

from support.engine import Driver, fake_answer, scripted_drafting

PROMPT = [0, 1, 2, 2, 1]
ANSWER = fake_answer(PROMPT, 30)


def overlapping(**options):
    driver = Driver.fake(page_size=4, **options)
    driver.runner.runs_beside_host = True
    return driver


@pytest.mark.parametrize(("num_states", "num_overlapped"), [(0, 28), (9, 28), (2, 0)])
def test_every_decode_step_after_the_first_is_planned_ahead_if_there_are_states(num_states, num_overlapped):
    driver = overlapping(num_states=num_states, rows=1)
    assert driver.token_ids(driver.run(PROMPT, max_tokens=30)) == ANSWER
    assert (len(driver.forwards), driver.num_overlapped) == (30, num_overlapped)


@pytest.mark.parametrize("num_states", [0, 9])
def test_no_step_runs_past_a_stop_token(num_states):
    driver = overlapping(num_states=num_states)
    stop = max(range(3), key=ANSWER.index)
    length = ANSWER.index(stop) + 1
    assert driver.token_ids(driver.run(PROMPT, max_tokens=30, stop_token_ids=(stop,))) == ANSWER[:length]
    assert len(driver.forwards) == length > 2


def test_a_token_that_has_a_draft_after_it_gets_a_new_plan():
    drafting = scripted_drafting(lambda prompt: [], period=99)
    driver = overlapping(drafting=drafting)
    driver.max_steps = 5
    driver.submit("a", PROMPT, max_tokens=30)
    driver.step()
    driver.step()
    (sequence,) = driver.scheduler._running
    sequence.drafter.propose = lambda count, _: ANSWER[10:12][:count] * (len(sequence.drafter) == 15)
    driver.finish()
    assert (driver.token_ids("a"), drafting.counts.accepted_tokens) == (ANSWER, 2)


def test_a_command_waits_for_one_step_at_most():
    driver = overlapping()
    driver.submit("a", PROMPT, max_tokens=30)
    driver.max_steps = 3
    while len(driver.forwards) < 4:
        driver.step()
    assert (len(driver.forwards), driver.num_overlapped) == (4, 2)
