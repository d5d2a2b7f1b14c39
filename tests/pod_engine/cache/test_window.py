"""What a sliding window holds, frees and hits, with the stand-in that checks every slot that a row reads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay_core.page_hash import PageHashes, longest_prefix
from support.checkpoints import random_prompt
from support.engine import Driver, fake_answer

WINDOW = 100  # not whole pages: a token may attend to the 7 pages before its own
SYSTEM = random_prompt(700, seed=99)


def hit(driver, prompt, **options):
    job = driver.run(prompt, **options)
    assert driver.token_ids(job) == fake_answer(prompt, options.get("max_tokens", 8))
    return driver.report(job).cached_tokens


def counts_at_each_step(driver, group):
    counts = []
    while driver.step():
        counts.append(driver.scheduler.cache.paged[group].counts())
    return counts


@pytest.mark.parametrize("windows", [(WINDOW,), (WINDOW, None)], ids=str)
def test_an_answer_of_ten_windows_never_takes_more_pages_than_one(windows):
    driver = Driver.fake(windows=windows)
    driver.submit("long", [5], max_tokens=10 * WINDOW)
    in_use = [each.total - each.free for each in counts_at_each_step(driver, 0)]
    assert max(in_use[: 2 * WINDOW]) == max(in_use) == 7 + 1 + 1  # the last is the prompt's, in the cache
    assert driver.token_ids("long") == fake_answer([5], 10 * WINDOW)


def test_a_prompt_of_ten_windows_holds_a_window_and_a_chunk():
    driver = Driver.fake(windows=(WINDOW, None))
    driver.submit("long", random_prompt(10 * WINDOW), chunk=64)
    assert max(each.held for each in counts_at_each_step(driver, 0)) == 7 + 1 + 4
    assert driver.report("long").chunks == (*[64] * 15, 39)


@pytest.mark.parametrize("chunk", [0, 5])
def test_a_pool_of_a_window_and_two_pages_serves_any_length_again_and_again(chunk):
    driver = Driver.fake(pool_tokens=9 * 16, windows=(WINDOW,))
    for prompt in (SYSTEM, SYSTEM, SYSTEM + SYSTEM):
        hit(driver, prompt, chunk=chunk, max_tokens=200)


def test_a_hit_needs_only_the_last_windows_pages():
    driver = Driver.fake(pool_tokens=20 * 16, windows=(WINDOW,))
    assert [hit(driver, SYSTEM, chunk=32) for _ in range(2)] == [0, 688]
    assert hit(driver, SYSTEM[:300]) == 0  # those pages have been evicted


@pytest.mark.parametrize("windows", [(WINDOW,), (None, WINDOW)], ids=str)
def test_a_shared_system_prompt_and_a_next_turn_hit(windows):
    driver, questions = Driver.fake(windows=windows), [random_prompt(300, seed) for seed in range(2)]
    assert [hit(driver, SYSTEM + question, max_tokens=300) for question in questions] == [0, 688]
    first = SYSTEM + questions[0]
    assert hit(driver, [*first, *fake_answer(first, 300), 9, 9]) == 1296
    assert hit(driver, [*first, 9, 9]) == 992  # a template may drop the last answer


@pytest.mark.parametrize("windows", [(WINDOW,), (None, WINDOW)], ids=str)
def test_long_prompts_flush_no_chats_last_window(windows):
    driver, chats = (
        Driver.fake(windows=windows, window_tokens=1600),
        [random_prompt(1500, seed) for seed in range(6)],
    )
    for chat in chats:
        hit(driver, chat, chunk=256)
    assert [hit(driver, (*chat[:-3], 1, 1, 1, 1)) for chat in chats] == [1488] * 6


def test_a_system_prompt_hits_from_its_third_request_on_however_long_the_questions_are():
    driver = Driver.fake(windows=(None, WINDOW), window_tokens=1600)
    assert [hit(driver, SYSTEM + random_prompt(2000, seed), chunk=256) for seed in range(5)] == [
        0,
        0,
        688,
        688,
        688,
    ]


def test_pages_of_the_full_layers_are_no_hit_without_the_window_and_are_not_stored_twice():
    driver = Driver.fake(windows=(None, WINDOW))
    hit(driver, SYSTEM)
    full, window = driver.scheduler.cache.paged
    window.forget(PageHashes(SYSTEM, 16)[41])
    assert (hit(driver, SYSTEM), full.counts().cached) == (41 * 16, 44)


def test_choices_share_the_prompts_window():
    driver = Driver.fake(windows=(WINDOW,))
    job = driver.run(SYSTEM, n=4, chunk=300)
    assert sum(sum(forward.values()) for forward in driver.forwards) == 699
    assert driver.token_ids(job, 3) == fake_answer(SYSTEM, 8, 3)


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 6), st.integers(0, 5))
def test_the_longest_prefix_is_the_one_that_trying_every_length_finds(cached, lookback, least):
    usable = [end for end in range(least, len(cached) + 1) if all(cached[max(0, end - lookback) : end])]
    assert longest_prefix(cached.__getitem__, lookback, least, len(cached)) == max(usable, default=least)
