"""Compares a pod's tokens and log-probabilities with transformers'."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.engine import Driver


def load_oracle(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


def assert_matches_transformers(folder, prompt, num_tokens, *, oracle_folder=None, **settings):
    driver = Driver.real(folder, dtype="float32", **settings)
    job = driver.run(prompt, max_tokens=num_tokens, chunk=50, logprobs=3, prompt_logprobs=3)

    oracle = load_oracle(oracle_folder or folder)
    oracle.generation_config.eos_token_id = None
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=num_tokens, do_sample=False)
    assert driver.token_ids(job) == expected[0, len(prompt) :].tolist()

    with torch.no_grad():
        logprobs = oracle(expected).logits[0, :-1].log_softmax(-1)
    entries = driver.scores(job) + [token.logprobs for token in driver.tokens(job)]
    assert [entry.token_id for entry in entries] == expected[0, 1:].tolist()
    ours = torch.tensor([(entry.logprob, *entry.top_logprobs) for entry in entries])
    theirs = torch.cat([logprobs.gather(1, expected[0, 1:, None]), logprobs.topk(3).values], dim=1)
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


def tokens_of_transformers(folder, prompt, count):
    oracle = load_oracle(folder)
    oracle.generation_config.eos_token_id = None
    tokens = oracle.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tuple(tokens[0, len(prompt) :].tolist())
