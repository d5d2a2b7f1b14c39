import collections

import pytest
import torch
from transformers import AutoModelForCausalLM

from pod_engine.sampling.sampler import uniform
from support.checkpoints import random_prompt
from support.engine import Driver

PROMPT = random_prompt(40)


@pytest.fixture
def driver(tiny):
    return Driver.real(tiny, dtype="float32")


@pytest.fixture(scope="module")
def oracle(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(**options):
        output = model.generate(torch.tensor([PROMPT]), max_new_tokens=60, do_sample=False, **options)
        return output[0, len(PROMPT) :].tolist()

    return generate


def answer(driver, **params):
    return driver.token_ids(driver.run(PROMPT, **{"max_tokens": 60} | params))


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_repetition_penalty_equals_transformers(driver, oracle, penalty):
    assert answer(driver, repetition_penalty=penalty) == oracle(repetition_penalty=penalty) != oracle()


def test_logit_bias_equals_transformers(driver, oracle):
    bias = {oracle()[0]: -100.0, 17: 3.5}
    assert answer(driver, logit_bias=bias) == oracle(sequence_bias={(k,): v for k, v in bias.items()})


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -0.5), (-1, 0.7)])
def test_presence_and_frequency_penalties_count_only_the_answer(driver, oracle, presence, frequency):
    def penalize(input_ids, scores):
        for token_id, count in collections.Counter(input_ids[0, len(PROMPT) :].tolist()).items():
            scores[0, token_id] -= presence + frequency * count
        return scores

    ours = answer(driver, presence_penalty=presence, frequency_penalty=frequency)
    assert ours == oracle(logits_processor=[penalize]) != oracle()


@pytest.mark.parametrize("min_tokens", [0, 3, 4])
def test_stop_ids_and_min_tokens_equal_transformers(driver, oracle, min_tokens):
    stop = oracle()[3]
    expected = oracle(eos_token_id=stop, pad_token_id=0, min_new_tokens=min_tokens)
    assert answer(driver, stop_token_ids=(stop,), min_tokens=min_tokens) == expected
    assert (len(expected) == 4) == (min_tokens < 4)


def test_logprobs_come_before_bias_penalties_and_temperature(driver):
    (plain,) = driver.tokens(driver.run(PROMPT, max_tokens=1, logprobs=5))
    params = {
        "temperature": 0.3,
        "logit_bias": {plain.logprobs.top_token_ids[4]: 100},
        "repetition_penalty": 2,
    }
    (bent,) = driver.tokens(driver.run(PROMPT, max_tokens=1, logprobs=5, **params))
    assert bent.logprobs.top_logprobs == plain.logprobs.top_logprobs
    assert bent.logprobs.logprob == plain.logprobs.top_logprobs[4]


def test_seeds_and_choices_each_give_their_own_answer(driver):
    job = driver.run(PROMPT, temperature=1, seed=0, n=3, max_tokens=60)
    choices = [driver.token_ids(job, choice) for choice in range(3)]
    assert choices[0] == answer(driver, temperature=1, seed=0)
    assert len({*map(tuple, choices), tuple(answer(driver, temperature=1, seed=1))}) == 4


def test_draws_are_uniform_along_each_coordinate():
    for draws in zip(
        *((uniform(i, 0, 0), uniform(0, i, 0), uniform(0, 0, i)) for i in range(4000)), strict=True
    ):
        assert max(abs(draw - rank / 4000) for rank, draw in enumerate(sorted(draws))) < 0.03
