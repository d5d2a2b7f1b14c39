import asyncio
import functools
import hashlib
import json
import random
import struct

import numpy as np
import pytest

from kvrelay import Sampling
from kvrelay_core.errors import SetupError
from kvrelay_core.page_hash import PageHashes
from support.checkpoints import VOCAB_SIZE, copy_with, make_tiny, random_prompt
from support.cluster import until
from support.drafters import FEW_TOKENS, DraftLog, ModelOracle
from support.engine import Driver, load, pod_settings
from support.families import SHAPES
from support.gguf_files import TOKENS, write_llama
from support.ranks import threaded_ranks
from support.tiers import empty_pools

PROMPT = random_prompt(38)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family="llama", **changes):
        folder = make_tiny(tmp_path_factory.mktemp(family), family, seed=1, **SHAPES[family][0] | changes)
        return str(folder), ModelOracle(folder)

    return make


def drafting(target, draft, **settings):
    driver = Driver.real(target, draft_model=draft, dtype="float32", **settings)
    return driver, DraftLog(driver.scheduler)


def forwards_of_drafter(driver):
    launches, launch = [], driver.runner.drafter.forward.launch
    driver.runner.drafter.forward.launch = lambda **options: launches.append(1) or launch(**options)
    return launches


def answers(driver, prompt, **options):
    job = driver.run(prompt, **FEW_TOKENS | {"max_tokens": 14, "logprobs": 2} | options)
    return [driver.tokens(job, choice) for choice in range(options.get("n", 1))]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_any_kind_of_cache_gives_the_draft_models_own_logits_and_the_targets_tokens(tiny, made, family):
    draft, oracle = made(family)
    (driver, log), plain = drafting(tiny, draft), Driver.real(tiny, dtype="float32", draft_tokens=0)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "seed": 1, "n": 2}
    for options in ({"chunk": 25}, penalties):
        assert answers(driver, PROMPT, **options) == answers(plain, PROMPT, **options)
        log.assert_agrees(oracle, every=2)
    assert driver.report("run-1").cached_tokens == plain.report("run-1").cached_tokens == 32
    assert 0 < log.counts.accepted_tokens < log.counts.drafted_tokens


@pytest.mark.parametrize(
    "settings", [{"tensor_parallel": 2}, {"kernels": "triton", "draft_tokens": 2}], ids=str
)
def test_ranks_and_the_triton_kernels_draft_too(made, settings):
    (target, _), (draft, oracle) = made("qwen2"), made()
    with threaded_ranks(target, pod_settings(draft_model=draft, **settings)) as ranks:
        driver, log = drafting(target, draft, ranks=ranks, **settings)
        driver.submit("job", PROMPT[:9], max_tokens=20, **FEW_TOKENS)
        log.stop_after_first_round(driver)
        log.assert_agrees(oracle)


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 1}, {"temperature": 1, "has_fresh_seed": True}], ids=str
)
def test_a_model_that_drafts_for_itself_shares_every_draw_and_edit(tiny, params):
    driver, log = drafting(tiny, str(tiny))
    driver.run(PROMPT, max_tokens=21, top_p=0.9, repetition_penalty=1.3, presence_penalty=1, seed=5, **params)
    assert log.counts.accepted_tokens == log.counts.drafted_tokens == 16


def test_a_request_whose_guesses_are_wrong_stops_drafting_and_its_neighbour_does_not(tiny, made):
    driver = Driver.real(tiny, draft_model=made()[0])
    driver.scheduler.drafting._favours_ngrams = lambda _: False
    driver.submit("wrong", PROMPT, max_tokens=100, temperature=1)
    driver.submit("right", PROMPT, max_tokens=300, temperature=1, logit_bias={5: 100})
    driver.finish()
    wrong, right = (sum(token.drafted for token in driver.tokens(name)[-50:]) for name in ("wrong", "right"))
    assert wrong <= 10 < 35 <= right


def test_n_grams_win_where_they_match(tiny):
    driver = Driver.real(tiny, draft_model=str(tiny))
    driver.run((*PROMPT, *[5] * 20), max_tokens=21, logit_bias={5: 100})
    assert driver.scheduler.drafting.totals == {
        f"draft_{name}:ngram:{position}": 4 for name in ("tokens", "accepted") for position in (1, 2, 3, 4)
    }


def test_a_busy_pod_spends_nothing_on_it_loses_no_hit_and_catches_up_later(tiny, made):
    draft, oracle = made()
    driver, log = drafting(tiny, draft)
    prompts, launches = [random_prompt(100, seed) for seed in range(8)], forwards_of_drafter(driver)
    for number, prompt in enumerate(prompts):
        driver.submit(str(number), prompt, max_tokens=20)
    driver.finish()
    assert not launches
    next_turn = driver.run((*prompts[0], *driver.token_ids("0"), 7), max_tokens=12)
    assert driver.report(next_turn).cached_tokens == 112
    log.assert_agrees(oracle, every=4)


@pytest.mark.parametrize(("draft_tokens", "max_tokens"), [(0, 8), (4, 1), (4, 0)])
def test_it_reads_no_prompt_whose_answer_can_have_no_drafts(tiny, made, draft_tokens, max_tokens):
    driver = Driver.real(tiny, draft_model=made()[0], draft_tokens=draft_tokens)
    launches = forwards_of_drafter(driver)
    driver.run(PROMPT, max_tokens=max_tokens, chunk=16)
    assert not launches


@pytest.mark.parametrize("seed", range(3))
def test_in_a_crowded_pool_every_cached_page_is_that_of_its_tokens(tiny, made, seed):
    draft, draws = made()[0], random.Random(seed)
    settings = {"page_size": 4, "draft_model": draft, "dtype": "float32"}
    driver, calm = Driver.real(tiny, kv_cache_tokens=320, **settings), Driver.real(tiny, **settings)
    log, prompts = DraftLog(driver.scheduler), {}
    for number in map(str, range(24)):
        prompts[number] = PROMPT[: draws.randrange(30)] + random_prompt(draws.randrange(1, 90), int(number))
        options = {"max_tokens": draws.randrange(1, 30), "n": draws.choice([1, 1, 3]), "chunk": 40}
        driver.submit(number, prompts[number], **options, **FEW_TOKENS)
        for _ in range(draws.choice([0, 0, 2, 12])):
            driver.step()
    driver.finish()
    assert 0 < log.counts.accepted_tokens < log.counts.drafted_tokens

    def pages(own):
        pool, nodes = own.runner.context.pools[1], own.scheduler.cache.paged[1].cache._nodes
        return {name: pool.read(np.arange(4, dtype=np.int32) + node.start) for name, node in nodes.items()}

    ours, num_checked = pages(driver), 0
    for number in list(prompts)[-8:]:
        for choice in range(3):
            calm.run((*prompts[number], *driver.token_ids(number, choice), 7), max_tokens=2)
    for name, page in pages(calm).items():
        if name in ours:
            assert page.equal(ours[name])
            num_checked += 1
    assert num_checked > 10


async def test_a_transfer_brings_its_pages_also_those_that_a_busy_pod_left_out(cluster, made, transport):
    draft, oracle = made()
    cluster.settings |= {"draft_model": draft, "dtype": "float32"}
    _, decode, router = await cluster.pair(local_prefill_tokens=0)
    log, prompt, sampling = DraftLog(decode.scheduler), random_prompt(200), Sampling(max_tokens=8, seed=1)
    allow, decode.scheduler.drafting.costs.allow = decode.scheduler.drafting.costs.allow, lambda _: False
    await (await cluster.router(decode)).client.generate(prompt[:100], sampling)
    decode.scheduler.drafting.costs.allow = allow
    decode.scheduler.drafting.model._catch_up = None  # so all must come from the prefill pod
    answer = await router.client.generate(prompt, sampling)
    assert (answer.trace.placement, answer.usage.cached_tokens) == ("remote", 96)
    log.assert_agrees(oracle, every=3)
    await cluster.assert_undisturbed(answer, prompt, sampling)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("num_drafted", [0, 50, 100])
async def test_a_tier_gives_the_whole_hit_and_as_many_of_its_pages_as_were_computed(
    cluster, made, family, num_drafted
):
    draft, oracle = made(family)
    cluster.settings |= {"draft_model": draft, "dtype": "float32"}
    decode = await cluster.pod("decode", host_cache_mib=16)
    router, drafts = await cluster.router(decode), decode.scheduler.drafting
    prompt, sampling = random_prompt(100), Sampling(max_tokens=8, seed=1)
    if num_drafted:
        await router.client.generate(prompt[:num_drafted], sampling)
    allow, drafts.costs.allow = drafts.costs.allow, lambda _: False
    await router.client.generate(prompt, sampling)
    await empty_pools(cluster)
    await router.client.generate(prompt[:97], Sampling(max_tokens=1))
    assert decode.pod.tiers.local[0].hit_tokens == 96
    if family == "llama":  # a window's group never lags
        num_pages = decode.scheduler.cache.paged[1].longest_hit(PageHashes(prompt, 16), 0, 6)
        assert num_pages == num_drafted // 16
    drafts.costs.allow, log = allow, DraftLog(decode.scheduler)
    answer = await router.client.generate(prompt, sampling)
    log.assert_agrees(oracle, every=3)
    await cluster.assert_undisturbed(answer, prompt, sampling)


async def test_an_answer_without_a_seed_survives_a_failover_exactly(cluster, made, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 7)
    cluster.settings = {"draft_model": made()[0]}
    pods = [await cluster.pod("decode") for _ in range(2)]
    router, sampling = await cluster.router(*pods), Sampling(max_tokens=30, ignore_eos=True)
    gates = [pod.hold_at(10) for pod in pods]
    asking = asyncio.ensure_future(router.client.generate(PROMPT, sampling))
    await until(lambda: any(pod.is_held for pod in pods))
    first = next(number for number, pod in enumerate(pods) if pod.is_held)
    gates[1 - first].set()
    await pods[first].stop()
    answer = await asking
    await cluster.assert_undisturbed(answer, PROMPT, sampling)

    seeded = Sampling(max_tokens=30, ignore_eos=True, seed=7)
    with_seed, cluster.settings = await router.client.generate(PROMPT, seeded), {}
    await cluster.assert_undisturbed(with_seed, PROMPT, seeded)  # as a pod without a drafter draws
    assert with_seed.token_ids != answer.token_ids


async def test_a_seed_draws_as_in_version_0_1_0(cluster, made):
    """There, a hash of seed, choice and position picks from the running sum of the probabilities."""
    cluster.folder, oracle = made()
    router = await cluster.router(await cluster.pod("decode", draft_model=cluster.folder))
    answer = await router.client.generate(PROMPT, Sampling(max_tokens=12, ignore_eos=True, seed=7, n=2))
    assert answer.trace.accepted_tokens
    for number, choice in enumerate(answer.choices):
        sums = oracle.draft_logits(list(PROMPT), list(choice.token_ids[:-1])).double().softmax(1).cumsum(1)
        for position, (token_id, row) in enumerate(zip(choice.token_ids, sums, strict=True), len(PROMPT)):
            digest = hashlib.blake2b(struct.pack("<qqq", 7, number, position), digest_size=8).digest()
            assert token_id == (row <= int.from_bytes(digest, "little") / 2**64).sum()


async def test_a_grammar_has_the_last_word_on_its_guesses(cluster, tiny):
    cluster.settings = {"draft_model": str(tiny)}
    decode = await cluster.pod("decode")
    router, log = await cluster.router(decode), DraftLog(decode.scheduler)
    sampling = Sampling(regex="[^!]{20}The ferry left the harbour[a-z]{9}", seed=1, max_tokens=99, logprobs=1)
    await cluster.assert_undisturbed(await router.client.generate(PROMPT, sampling), PROMPT, sampling)
    assert log.totals["draft_accepted:model:1"] > 0 < log.totals["draft_accepted:grammar:1"]


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 11, VOCAB_SIZE + 20])
def test_the_vocabularies_may_be_padded_differently(tiny, made, vocab_size):
    (driver, log), last = drafting(tiny, made(vocab_size=vocab_size)[0]), VOCAB_SIZE - 1
    options = {"logit_bias": FEW_TOKENS["logit_bias"] | {last: 100}, "top_k": 7, "max_tokens": 30}
    plain = Driver.real(tiny, dtype="float32")
    assert answers(driver, (*PROMPT, last), **options) == answers(plain, (*PROMPT, last), **options)
    assert log.counts.accepted_tokens


def test_a_gguf_file_drafts_although_its_way_of_cutting_text_is_unknown(tmp_path):
    unknown = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}
    target, draft = write_llama(tmp_path / "target.gguf"), write_llama(tmp_path / "draft.gguf", unknown)
    driver, log = drafting(target, str(draft))
    driver.run(range(3, 30), max_tokens=11)
    assert log.counts.accepted_tokens == log.counts.drafted_tokens == 8

    swapped = {"tokenizer.ggml.tokens": [*TOKENS[:-2], "b", "a"]}
    with pytest.raises(SetupError, match=r"has other token ids than .*: 'a' is 264 there, and 263 in MODEL$"):
        load(target, draft_model=str(write_llama(tmp_path / "other.gguf", unknown | swapped)))


def test_an_empty_name_is_no_draft_model(tiny):
    assert load(tiny, draft_model="").identity == load(tiny).identity


def test_pods_differ_by_its_weights_and_their_rounding(tiny, made):
    draft = made()[0]
    choices = [
        {},
        {"draft_model": draft, "draft_quantize": "none"},
        {"draft_model": draft, "draft_quantize": "int4"},
    ]
    choices.append({"draft_model": made(initializer_range=0.1)[0], "draft_quantize": "none"})
    assert len({load(tiny, **settings).identity for settings in choices}) == 4


def test_what_cannot_draft_is_refused_in_one_line(tiny, hybrid, made, tmp_path):
    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    swapped = copy_with(tiny, tmp_path, "tokenizer.json", model=model)
    for settings, message in [
        (
            {"draft_model": str(swapped)},
            r"--draft-model: .* has other token ids than .*: 'a' is 67 there, and 66",
        ),
        ({"draft_model": "./absent"}, r"--draft-model: \./absent is not a folder or a file"),
        ({"draft_model": str(hybrid)}, r"--draft-model: .* has an n-gram table"),
        ({"draft_model": made()[0], "tensor_parallel": 3}, r"--draft-model: .*"),
        ({"draft_model": str(tiny), "mtp": True}, r"--mtp and --draft-model are two ways"),
        ({"draft_quantize": "int8"}, r"--draft-quantize needs --draft-model"),
    ]:
        target = made(num_attention_heads=6, hidden_size=48)[0] if "tensor_parallel" in settings else tiny
        with pytest.raises(SetupError, match=f"^{message}[^\n]*$"):
            load(target, **settings)
