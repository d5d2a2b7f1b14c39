import pytest

from pod_engine.scheduler.drafting import Drafting
from support.checkpoints import random_prompt
from support.engine import Driver, ScriptedDrafter, fake_answer, scripted_drafting

PROMPT = random_prompt(10)
ANSWER = fake_answer(PROMPT, 60)


def perfect(prompt):
    return ScriptedDrafter(lambda own: fake_answer(own, 60), 999, prompt)


def test_a_forward_yields_its_right_drafts_and_one_more_token():
    driver = Driver.fake(drafting=Drafting(4, 0.125, make_drafter=perfect))
    tokens = driver.tokens(driver.run(PROMPT, max_tokens=18))
    assert [token.token_id for token in tokens] == ANSWER[:18]
    assert len(driver.forwards) == 1 + 3 + 1  # the last drafts only what max_tokens leaves room for
    assert sum(token.drafted for token in tokens) == sum(token.accepted for token in tokens) == 13
    assert list(vars(driver.scheduler.drafting.counts).values()) == [4, 4, 13, 13]


def test_a_stop_token_among_the_drafts_ends_the_answer_there():
    stop = max(range(3), key=ANSWER.index)
    driver = Driver.fake(drafting=Drafting(30, 0.125, make_drafter=perfect))
    assert (
        driver.token_ids(driver.run(PROMPT, max_tokens=50, stop_token_ids=(stop,)))
        == ANSWER[: ANSWER.index(stop) + 1]
    )
    assert driver.scheduler.drafting.counts.drafted_tokens == 30


@pytest.mark.parametrize(("max_tokens", "streams", "drafts"), [(4, 7, True), (4, 8, False), (0, 1, False)])
def test_drafts_stop_when_the_batch_is_compute_bound_or_when_turned_off(max_tokens, streams, drafts):
    driver = Driver.fake(drafting=Drafting(max_tokens, 0.125, make_drafter=perfect))
    for seed in range(streams):
        driver.submit(str(seed), random_prompt(5, seed))
    driver.finish()
    assert bool(driver.scheduler.drafting.counts.drafted_tokens) == drafts


def test_a_stream_drafts_nothing_beside_a_chunk():
    driver = Driver.fake(drafting=Drafting(4, 0.125, make_drafter=perfect))
    driver.submit("stream", PROMPT, max_tokens=50)
    driver.submit("long", random_prompt(1000, 1), chunk=100)
    for _ in range(10):
        driver.step()
    assert len(driver.tokens("stream")) == 10


@pytest.mark.parametrize("num_states", [0, 30])
def test_rejected_drafts_leave_the_cache_as_a_run_without_drafts_does(num_states):
    def cache_after(drafting):
        driver = Driver.fake(page_size=4, rows=2, num_states=num_states, drafting=drafting)
        driver.run(PROMPT, max_tokens=55)
        pages = driver.scheduler.cache
        stored = {
            name: driver.runner.pools[0][node.start :][:4].tolist()
            for name, node in pages.paged[0].cache._nodes.items()
        }
        states = pages.states._snapshots if num_states else {}
        return stored, {name: driver.runner.states[own.start] for name, own in states.items()}, pages.counts()

    assert cache_after(scripted_drafting(lambda prompt: ANSWER, period=3)) == cache_after(None)
