import pytest

from kvrelay_core.request import ChunkPolicy
from kvrelay_core.settings import RouterSettings
from pod_engine.scheduler.plan import Recalled, Reserved
from pod_engine.scheduler.sequence import State
from router_service.fleet.chunk_policy import choose_chunk_policy
from support.checkpoints import random_prompt
from support.engine import Driver, fake_answer


@pytest.mark.parametrize(
    ("to_compute", "live_for", "expected"),
    [(1537, 99, [512, 512, 512, 1]), (3000, 0, [2048, 952]), (5000, 1, [512, 2048, 2048, 392])],
)
def test_forwards_follow_the_routers_policy_for_the_reported_load(to_compute, live_for, expected):
    driver = Driver.fake()
    driver.submit("stream", [1], max_tokens=1 + live_for)
    driver.step()
    driver.submit("long", random_prompt(to_compute + 1))
    while not driver.tokens("long"):
        load = driver.scheduler.load()
        contended = bool(set(load.decoding_ids) - {"long"})
        driver.policies["long"].current = choose_chunk_policy(RouterSettings(), load, contended=contended)
        driver.step()
    assert [forward["long"] for forward in driver.forwards if forward] == expected
    assert list(driver.report("long").chunks) == expected


def test_a_stream_that_the_router_has_not_heard_of_yet_still_shrinks_the_chunk():
    driver = Driver.fake()
    driver.submit("stream", [1])
    driver.submit("long", random_prompt(3000))
    driver.policies["long"].current = ChunkPolicy(2048, 512)
    driver.step()
    assert driver.forwards == [{"long": 512}]


def test_the_chunk_size_caps_a_forward_over_all_its_requests_and_decode_rows_come_on_top():
    driver = Driver.fake()
    driver.submit("stream", [1], max_tokens=50)
    for seed in range(4):
        driver.submit(str(seed), random_prompt(151, seed), chunk=100)
    for step in range(1, 7):
        driver.step()
        assert sum(driver.forwards[-1].values()) == 100
        assert len(driver.tokens("stream")) == step


def test_chunk_size_0_computes_a_prompt_in_one_forward():
    driver = Driver.fake()
    assert driver.report(driver.run(random_prompt(9000), chunk=0)).chunks == (8999,)


def test_a_second_request_reuses_a_prefix_while_the_first_is_mid_prefill():
    driver, prompt = Driver.fake(), random_prompt(2000)
    driver.submit("first", prompt, chunk=128)
    for _ in range(2):
        driver.step()
    driver.submit("second", prompt[:256] + random_prompt(20, seed=1), chunk=128)
    driver.step()
    assert (driver.report("second").cached_tokens, driver.report("second").chunks) == (256, (19,))
    assert not driver.events["first"]


@pytest.mark.parametrize("chunk", [0, 100, 512])
def test_eight_requests_that_arrive_together_compute_their_system_prompt_once(chunk):
    driver = Driver.fake()
    for seed in range(8):
        driver.submit(str(seed), random_prompt(800, 99) + random_prompt(11, seed), chunk=chunk)
    driver.finish()
    computed = sum(sum(forward.values()) for forward in driver.forwards)
    # A chunk that ends inside a page leaves a few tokens for whichever request goes on from that page.
    assert 800 + 8 * 10 <= computed <= 800 + 8 * 10 + (8 * 15 if chunk % 16 else 0)


def test_choices_share_one_computed_prompt():
    driver, prompt = Driver.fake(), random_prompt(100)
    job = driver.run(prompt, n=5)
    assert [forward for forward in driver.forwards if forward] == [{job: 99}]
    assert [driver.token_ids(job, choice) for choice in range(5)] == [
        fake_answer(prompt, 8, c) for c in range(5)
    ]


def test_the_next_turn_of_a_chat_hits_the_last_answer():
    driver, prompt = Driver.fake(), random_prompt(20)
    answer = driver.token_ids(driver.run(prompt, max_tokens=50))
    assert driver.report(driver.run([*prompt, *answer, 9, 9])).cached_tokens == 64


def test_duplicate_pages_are_freed_and_reused_under_a_live_request():
    driver, prompt = Driver.fake(pool_tokens=160), random_prompt(70)
    for twin in "ab":
        driver.submit(twin, prompt, max_tokens=9, prompt_logprobs=0)  # so each computes pages of its own
    driver.step()
    assert driver.forwards == [{"a": 69, "b": 69}]
    assert driver.scheduler.load().pages.held == 4 + 2
    driver.submit("reuser", random_prompt(60, seed=1), max_tokens=2)
    driver.step()
    assert driver.scheduler.load().pages.held == 10
    driver.finish()
    assert driver.token_ids("a") == driver.token_ids("b") == fake_answer(prompt, 9)


def test_a_short_prompt_does_not_wait_for_a_50_chunk_prompt():
    driver = Driver.fake()
    driver.submit("long", random_prompt(5001), chunk=100)
    for seed in range(1, 9):
        driver.submit(str(seed), random_prompt(30, seed), chunk=100)
        driver.step()
        driver.step()
        assert driver.tokens(str(seed))
    assert not driver.events["long"]


def test_a_flood_of_short_prompts_does_not_starve_a_long_one():
    driver = Driver.fake()
    driver.submit("long", random_prompt(501), chunk=100)
    for seed in range(1, 21):
        driver.submit(str(seed), random_prompt(101, seed), chunk=100, max_tokens=1)
        driver.step()
    assert driver.tokens("long")


def test_a_pool_that_fills_mid_prompt_pauses_and_then_finishes_everything():
    driver, prompt = Driver.fake(pool_tokens=320), random_prompt(250)
    for stream in "12":
        driver.submit(stream, [int(stream)], max_tokens=100)
    driver.submit("long", prompt, chunk=4)
    while not driver.scheduler.load().pauses:
        assert driver.step()
    assert not driver.events["long"]
    driver.finish()
    assert driver.token_ids("long") == fake_answer(prompt, 8)
    assert driver.token_ids("2") == fake_answer([2], 100)
    assert driver.report("long").cached_tokens == 0  # finding its own pages again is no hit


def test_a_live_stream_recalls_a_younger_transfer_instead_of_pausing():
    driver, prompt = Driver.fake(pool_tokens=160), random_prompt(140)
    driver.submit("live", [1], max_tokens=100)
    driver.submit("long", prompt, kind="receive")
    while driver.step():
        pass
    assert (len(driver.tokens("live")), driver.of_type("long", Recalled)) == (16, [Recalled()])
    driver.scheduler.end_transfer("long", 0, 0)
    for count in range(17, 101):
        driver.step()
        assert len(driver.tokens("live")) == count
    driver.finish()
    assert driver.token_ids("long") == fake_answer(prompt, 8)


def test_two_transfers_that_fill_the_pool_and_each_need_one_more_page_both_finish():
    driver, prompts = Driver.fake(pool_tokens=64), {"a": random_prompt(32), "b": random_prompt(32, seed=1)}
    for job, prompt in prompts.items():
        driver.submit(job, prompt, kind="receive")
    driver.step()
    assert driver.scheduler.load().pages.free == 0
    for job, prompt in prompts.items():
        (reserved,) = driver.of_type(job, Reserved)
        driver.runner.fill(*reserved.regions, prompt)
        driver.scheduler.end_transfer(job, 31, 0)
    driver.finish()
    assert all(driver.token_ids(job) == fake_answer(prompt, 8) for job, prompt in prompts.items())


@pytest.mark.parametrize("kind", ["generate", "export"])
@pytest.mark.parametrize("steps", range(6))
def test_a_cancel_at_any_chunk_boundary_emits_nothing_more_and_frees_every_page(kind, steps):
    driver, prompt = Driver.fake(), random_prompt(100)
    driver.submit("gone", prompt, chunk=30, kind=kind)
    for _ in range(steps):
        driver.step()
    before = len(driver.events["gone"])
    driver.scheduler.cancel("gone")
    driver.finish()
    assert len(driver.events["gone"]) == before
    assert driver.token_ids(driver.run(prompt)) == fake_answer(prompt, 8)


def test_an_unlisted_change_of_state_raises():
    driver = Driver.fake()
    driver.submit("job", [1, 2])
    (span,) = driver.scheduler.plan().spans
    with pytest.raises(RuntimeError, match="a RUNNING sequence cannot become RECEIVING"):
        span.sequence.move_to(State.RECEIVING, None)
