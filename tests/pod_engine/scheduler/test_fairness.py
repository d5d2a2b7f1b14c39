"""Who is admitted next, and who pauses, among requests and priorities."""

import itertools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pod_engine.scheduler.fairness import MAX_PASSES
from support.checkpoints import random_prompt
from support.engine import Driver, fake_answer


def submit_list(driver, name, size, length=2, **params):
    for number in range(size):
        driver.submit(f"{name}{number}", random_prompt(length, number), batch=name, **params)


def steps_until(driver, condition):
    count = 0
    while not condition():
        assert driver.step()
        count += 1
    return count


def num_begun(driver, name):
    return sum(job_id.startswith(name) and bool(driver.tokens(job_id)) for job_id in list(driver.events))


@pytest.mark.parametrize("limit", [{"pool_tokens": 256}, {"rows": 16}], ids=str)
def test_a_chat_starts_at_once_behind_a_list_of_600(limit):
    driver = Driver.fake(**limit)
    submit_list(driver, "list", 600, max_tokens=12)
    driver.step()
    driver.submit("chat", [1, 2, 3], max_tokens=5)
    assert steps_until(driver, lambda: driver.tokens("chat")) == 1
    driver.finish()
    assert driver.token_ids("chat") == fake_answer([1, 2, 3], 5)
    assert all(driver.token_ids(f"list{n}") == fake_answer(random_prompt(2, n), 12) for n in range(600))


def test_two_lists_get_equal_shares_though_one_came_first():
    driver = Driver.fake(rows=8)
    submit_list(driver, "a", 200)
    driver.step()
    submit_list(driver, "b", 200)
    steps_until(driver, lambda: num_begun(driver, "b") >= 100)
    assert abs(num_begun(driver, "a") - 100) <= 8


def test_a_lower_priority_is_admitted_first():
    driver, priorities = Driver.fake(rows=1), [3, -2, 0, 7, -5]
    for priority in priorities:
        driver.submit(str(priority), [1, 2], priority=priority)
    driver.finish()
    assert list(driver.events) == [str(priority) for priority in sorted(priorities)]


@pytest.mark.parametrize(("priority", "pauses"), [(-1, 1), (0, 0), (1, 0)])
def test_only_a_lower_priority_takes_a_running_requests_place(priority, pauses):
    driver = Driver.fake(rows=1)
    driver.submit("running", [1, 2], max_tokens=20)
    driver.step()
    driver.submit("newcomer", [2, 1], priority=priority)
    driver.step()
    assert bool(driver.tokens("newcomer")) == bool(pauses)
    driver.finish()
    assert (driver.scheduler.load().pauses, driver.token_ids("running")) == (pauses, fake_answer([1, 2], 20))


@pytest.mark.parametrize(("priority_of_older", "first_done"), [(0, "older"), (1, "younger")])
def test_when_pages_run_out_the_higher_priority_pauses_and_else_the_younger(priority_of_older, first_done):
    driver = Driver.fake(pool_tokens=64)
    driver.submit("older", [1], max_tokens=60, priority=priority_of_older)
    driver.step()
    driver.submit("younger", [2], max_tokens=60)
    steps_until(driver, lambda: 60 in map(len, map(driver.tokens, ["older", "younger"])))
    assert len(driver.tokens(first_done)) == 60


def test_nobody_pauses_for_a_prompt_that_would_still_not_fit():
    driver = Driver.fake(pool_tokens=2048)
    driver.submit("peer", random_prompt(600), priority=-1, max_tokens=100)
    submit_list(driver, "stream", 8, 20, max_tokens=50)
    steps_until(driver, lambda: num_begun(driver, "stream") == 8)
    driver.submit("long", random_prompt(1800, 99), priority=-1, max_tokens=4)
    driver.finish()
    assert (driver.scheduler.load().pauses, len(driver.tokens("long"))) == (0, 4)


def test_a_prompt_counts_once_towards_the_share_of_all_its_choices():
    driver = Driver.fake(pool_tokens=2048)
    driver.submit("eight", random_prompt(900), n=8, max_tokens=60)
    steps_until(driver, lambda: driver.scheduler.load().running == 8)
    driver.submit("long", random_prompt(1300, 99), max_tokens=4)
    driver.finish()
    assert (driver.scheduler.load().pauses, len(driver.tokens("long"))) == (0, 4)


def test_an_overdue_prompt_takes_its_room_from_its_equals_and_does_not_hold_up_urgent_requests():
    driver = Driver.fake(pool_tokens=2048)
    submit_list(driver, "stream", 3, 200, priority=1, max_tokens=400)
    driver.step()
    driver.submit("long", random_prompt(1800, 99), priority=1, max_tokens=4)
    for name in map(str, range(MAX_PASSES + 4)):
        driver.submit(name, [1, 2, 3], priority=-5, max_tokens=1)
        assert steps_until(driver, lambda name=name: driver.tokens(name)) <= 5
    assert driver.tokens("long")


def test_an_endless_flood_of_a_lower_priority_starves_nobody():
    driver = Driver.fake(rows=2)
    driver.submit("patient", [1, 2], priority=9, max_tokens=30)
    for number in range(4 * MAX_PASSES):
        for twin in "ab":
            driver.submit(f"{twin}{number}", [2, 1], max_tokens=1)
        driver.step()
    assert driver.scheduler.load().waiting
    assert driver.token_ids("patient") == fake_answer([1, 2], 30)


def test_a_long_prompt_gets_its_room_among_a_flood_of_short_ones():
    driver, prompt = Driver.fake(pool_tokens=128), random_prompt(110)
    for number in range(60):
        if number == 5:
            driver.submit("long", prompt, max_tokens=4)
        for twin in "ab":
            driver.submit(f"{twin}{number}", [2, 1], max_tokens=4)
        driver.step()
    assert driver.token_ids("long") == fake_answer(prompt, 4)


def test_the_work_of_a_burst_grows_in_step_with_it():
    def num_lines_run(size):
        driver, lines = Driver.fake(pool_tokens=256), itertools.count()

        def trace(frame, *_):
            next(lines)
            return trace if "pod_engine" in frame.f_code.co_filename else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for number in range(size):  # half of them in one list, and half each by itself
                driver.submit(str(number), [1, 2], max_tokens=2, batch="list" * (number % 2))
            while driver.step():
                driver.scheduler.load()
        finally:
            sys.settrace(before)
        return next(lines)

    assert num_lines_run(1000) < 10.5 * num_lines_run(100)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(-1, 1), st.integers(1, 6), st.integers(1, 70), st.integers(1, 3), st.integers(0, 4)
        ),
        max_size=8,
    )
)
def test_any_mix_of_lists_and_priorities_ends_with_the_right_tokens(requests):
    driver = Driver.fake(pool_tokens=96, rows=4)
    for name, (priority, size, length, n, num_steps) in zip("abcdefgh", requests, strict=False):
        submit_list(driver, name, size, length, priority=priority, n=n, max_tokens=20)
        for _ in range(num_steps):
            driver.step()
    most_steps = 40 * sum(size * n for _, size, _, n, _ in requests)
    assert not all(driver.step() for _ in range(most_steps + 1))
    driver.finish()
    for name, (_, size, length, n, _) in zip("abcdefgh", requests, strict=False):
        for number, choice in itertools.product(range(size), range(n)):
            assert driver.token_ids(f"{name}{number}", choice) == fake_answer(
                random_prompt(length, number), 20, choice
            )
