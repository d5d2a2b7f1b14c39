"""However a pod runs a request, its tokens and log-probabilities have the same bits."""

import pytest

from support.checkpoints import random_prompt
from support.engine import Driver, scripted_drafting

SYSTEM = random_prompt(290, seed=99)
PROMPTS = [SYSTEM + random_prompt(5 + 9 * seed, seed) for seed in range(5)] + [random_prompt(1), SYSTEM[:193]]
RULES = {
    "max_tokens": 70,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "logprobs": 4,
    "n": 2,
}


def outcome(driver, index):
    return [driver.tokens(str(index), choice) for choice in range(2)]


def submit(driver, index, **options):
    driver.submit(str(index), PROMPTS[index], seed=index, **RULES | options)


KINDS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
    "int8": {"quantize": "int8"},
    "int8_kv": {"kv_cache_dtype": "int8"},
}


@pytest.fixture(
    scope="module",
    params=["tiny-bfloat16", "tiny-float32", "tiny-int8", "hybrid-bfloat16", "hybrid-float32", "hybrid-int8"],
)
def start(request):
    """Starts a pod of one model and kind."""
    name, kind = request.param.split("-")
    folder = request.getfixturevalue(name)

    def start(page_size=16, **settings):
        if name == "hybrid":  # sparse attention needs a multiple of 4
            page_size = {1: 4, 3: 12}.get(page_size, page_size)
        return Driver.real(folder, page_size=page_size, **KINDS[kind], **settings)

    return start


@pytest.fixture(scope="module")
def alone(start):
    """Each request by itself, on a cold pod, in one chunk."""
    drivers = [start(draft_tokens=0) for _ in PROMPTS]
    for index, driver in enumerate(drivers):
        submit(driver, index, prompt_logprobs=2)
        driver.finish()
    return drivers


def run_together(driver, alone, **options):
    for index in range(len(PROMPTS)):
        submit(driver, index, **options)
    driver.finish()
    for index, expected in enumerate(alone):
        assert outcome(driver, index) == outcome(expected, index)


# Each mode with pages that are whole tiles of the native kernels, and with pages that aren't.
LAYOUTS = [(1, "token"), (16, "token"), (3, "page"), (64, "page"), (3, "device"), (16, "device")]


@pytest.mark.parametrize(("page_size", "mode"), LAYOUTS)
def test_batches_chunks_pages_threads_and_index_modes(start, alone, page_size, mode):
    chunk, threads = {"token": (0, 2), "page": (1, 1), "device": (37, 3)}[mode]
    driver = start(page_size=page_size, token_index_mode=mode, threads=threads)
    run_together(driver, alone, chunk=chunk)


@pytest.mark.parametrize("page_size", [1, 3, 16, 64])
def test_cache_hits(start, alone, page_size):
    driver = start(page_size=page_size)
    run_together(driver, alone)
    driver.events.clear()
    run_together(driver, alone)
    for index, prompt in enumerate(PROMPTS):
        size = driver.scheduler.cache.page_size
        assert driver.report(str(index)).cached_tokens == (len(prompt) - 1) // size * size


@pytest.mark.parametrize(("page_size", "mode"), LAYOUTS)
def test_pauses_among_shared_prefixes(start, alone, page_size, mode):
    driver = start(page_size=page_size, token_index_mode=mode, kv_cache_tokens=576)
    run_together(driver, alone, chunk=50)
    assert driver.scheduler.load().pauses > 0


@pytest.mark.parametrize("page_size", [3, 16])
def test_prompt_logprobs_in_a_warm_crowded_pool(start, alone, page_size):
    driver = start(page_size=page_size, kv_cache_tokens=800)
    driver.run(SYSTEM)
    run_together(driver, alone, chunk=90, prompt_logprobs=2)
    for index, expected in enumerate(alone):
        assert driver.scores(str(index)) == expected.scores(str(index))
        assert len(driver.scores(str(index))) == len(PROMPTS[index]) - 1
        assert driver.report(str(index)).cached_tokens == 0


def script_drafts(driver, alone, period):
    def answer_of(prompt):
        return alone[PROMPTS.index(prompt)].token_ids(str(PROMPTS.index(prompt)))

    driver.scheduler.drafting = scripted_drafting(answer_of, period, driver.runner.context.side_input)
    return driver.scheduler.drafting


@pytest.mark.parametrize(("page_size", "pool", "period"), [(16, 4096, 99), (1, 4096, 2), (3, 576, 7)])
def test_right_and_wrong_drafts_with_cache_hits_and_pauses(start, alone, page_size, pool, period):
    driver = start(page_size=page_size, kv_cache_tokens=pool)
    drafting = script_drafts(driver, alone, period)
    for _ in range(2):
        driver.events.clear()
        run_together(driver, alone, chunk=100)
    assert 0 < drafting.counts.accepted_tokens < drafting.counts.drafted_tokens


@pytest.mark.parametrize("start", ["tiny-int8_kv", "hybrid-int8_kv"], indirect=True, scope="module")
@pytest.mark.parametrize("page_size", [3, 16])
def test_an_int8_kv_cache_with_chunks_drafts_cache_hits_and_pauses(start, alone, page_size):
    driver = start(page_size=page_size, kv_cache_tokens=576, threads=2)
    script_drafts(driver, alone, period=7)
    run_together(driver, alone, chunk=37)
    assert driver.scheduler.load().pauses > 0
    assert any(driver.report(str(index)).cached_tokens for index in range(len(PROMPTS)))


def test_a_chunk_that_skips_the_last_layer_stores_the_same_pages(start):
    whole, skipping = (start() for _ in range(2))
    expected = whole.tokens(whole.run(random_prompt(700), prompt_logprobs=0, **RULES))
    assert skipping.tokens(skipping.run(random_prompt(700), **RULES)) == expected


def test_a_gguf_file_of_mixed_types_batched_chunked_cached_drafted_and_paused(packed_gguf):
    alone = Driver.real(packed_gguf, draft_tokens=0)
    for index in range(len(PROMPTS)):
        submit(alone, index, cache_salt=str(index))
        alone.finish()
    crowded = Driver.real(packed_gguf, page_size=3, kv_cache_tokens=576, threads=2)
    crowded.scheduler.drafting = drafting = scripted_drafting(
        lambda prompt: alone.token_ids(str(PROMPTS.index(prompt))), 7, crowded.runner.context.side_input
    )
    run_together(crowded, [alone] * len(PROMPTS), chunk=37)
    assert 0 < drafting.counts.accepted_tokens < drafting.counts.drafted_tokens
    assert crowded.scheduler.load().pauses > 0


def test_smollm2_in_bfloat16(smollm2):
    prompts = [random_prompt(280), random_prompt(280)[:100] + random_prompt(9, seed=1)]
    params = {"max_tokens": 24, "temperature": 1.0, "seed": 3, "logprobs": 5}
    plain = Driver.real(smollm2, threads=2)
    expected = [plain.tokens(plain.run(prompt, prompt_logprobs=0, **params)) for prompt in prompts]
    crowded = Driver.real(smollm2, page_size=3, kv_cache_tokens=321, token_index_mode="device")
    for index, prompt in enumerate(prompts):
        crowded.submit(str(index), prompt, chunk=67, **params)
    crowded.finish()
    assert [crowded.tokens("0"), crowded.tokens("1")] == expected
    assert crowded.scheduler.load().pauses > 0
