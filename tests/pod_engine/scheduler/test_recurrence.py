"""Prefix caching when a prefix is usable only at a snapshot."""

import pytest

from support.checkpoints import random_prompt
from support.engine import Driver, fake_answer

SYSTEM = random_prompt(200, seed=99)


@pytest.fixture
def driver():
    return Driver.fake(rows=8, num_states=40)


def hit(driver, prompt, **options):
    job = driver.run(prompt, **options)
    assert driver.token_ids(job) == fake_answer(prompt, options.get("max_tokens", 8))
    return driver.report(job).cached_tokens


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (96, 80), (100, 96)])
def test_a_repeated_prompt_hits(driver, length, cached):
    assert [hit(driver, SYSTEM[:length]) for _ in range(2)] == [0, cached]


def test_a_shared_system_prompt_hits_once_a_second_prompt_has_left_it(driver):
    assert [hit(driver, SYSTEM + random_prompt(50, seed)) for seed in range(4)] == [0, 0, 192, 192]


def test_snapshots_do_not_change_the_chunk_cuts(driver):
    assert driver.report(driver.run(SYSTEM, chunk=70)).chunks == (70, 70, 59)
    assert [hit(driver, (*SYSTEM[:length], 1, 1)) for length in (70, 140)] == [64, 128]


def test_the_next_turn_of_a_chat_hits_and_an_answer_keeps_one_snapshot(driver):
    answer = driver.token_ids(driver.run(SYSTEM, max_tokens=100))
    assert len(driver.scheduler.cache.states._snapshots) == 2 + 1  # the prompt's, and the answer's
    assert hit(driver, [*SYSTEM, *answer, 9, 9]) == 288
    assert hit(driver, [*SYSTEM, 9, 9]) == 192  # a template may drop or rewrite the last answer


@pytest.mark.parametrize("length", range(176, 192))
def test_a_next_turn_hits_when_the_template_rewrites_the_end_of_the_prompt(driver, length):
    driver.run(SYSTEM[:length])
    assert hit(driver, SYSTEM[: length - 4] + (1,) * 30) == (length - 4) // 16 * 16


def test_a_long_prompt_does_not_flush_the_snapshots_of_other_chats():
    driver, chats = Driver.fake(rows=4, num_states=12), [random_prompt(30, seed) for seed in range(5)]
    for chat in chats:
        driver.run(chat, max_tokens=1)
    driver.run(random_prompt(5000, seed=9), chunk=128)
    assert [hit(driver, chat, max_tokens=1) for chat in chats] == [16] * 5


def test_eight_requests_that_arrive_together_compute_their_system_prompt_once(driver):
    for seed in range(8):
        driver.submit(str(seed), SYSTEM + random_prompt(41, seed))
    driver.finish()
    assert sum(sum(forward.values()) for forward in driver.forwards) == 192 + 8 * 48


def test_choices_share_the_prompts_state(driver):
    job = driver.run(SYSTEM, n=4)
    assert [forward for forward in driver.forwards if forward] == [{job: 199}]
    assert driver.token_ids(job, 3) == fake_answer(SYSTEM, 8, 3)


def test_snapshots_keep_to_their_budget_and_routers_hear_of_each():
    driver, announced = Driver.fake(rows=1, num_states=6), set()
    for seed in [0, 1, 2, 0, 3, 0, 4, 5]:
        driver.run(random_prompt(20, seed))
        stored, evicted = driver.scheduler.cache.take_changes()
        announced = announced - set(evicted) | set(stored)
        assert announced == driver.scheduler.cache.states._snapshots.keys()
    assert [hit(driver, random_prompt(20, seed)) for seed in (0, 5, 1)] == [16, 16, 0]
