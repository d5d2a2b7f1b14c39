"""Compares a pod's tokens and log-probabilities with transformers'."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.engine import Driver


def load_oracle(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


class Oracle:
    def __init__(self, folder):
        self._model = load_oracle(folder)

    def assert_agrees(self, prompt, prompt_entries, answer_entries):
        """Each token is the likeliest after all before it, so the answer is the one that `generate` gives."""
        answer, entries = [entry.token_id for entry in answer_entries], [*prompt_entries, *answer_entries]
        tokens = torch.tensor([[*prompt, *answer]])
        with torch.no_grad():
            logprobs = self._model(tokens).logits[0, :-1].log_softmax(-1)
        assert answer == logprobs[len(prompt) - 1 :].argmax(1).tolist()
        assert [entry.token_id for entry in entries] == tokens[0, 1:].tolist()
        ours = torch.tensor([(entry.logprob, *entry.top_logprobs) for entry in entries])
        theirs = torch.cat([logprobs.gather(1, tokens[0, 1:, None]), logprobs.topk(3).values], dim=1)
        torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)

    def assert_driver_agrees(self, driver, prompt, num_tokens, chunk=50):
        job = driver.run(prompt, max_tokens=num_tokens, chunk=chunk, logprobs=3, prompt_logprobs=3)
        assert len(driver.tokens(job)) == num_tokens
        self.assert_agrees(prompt, driver.scores(job), [token.logprobs for token in driver.tokens(job)])


def assert_matches_transformers(folder, prompt, num_tokens, *, oracle_folder=None, **settings):
    driver = Driver.real(folder, dtype="float32", **settings)
    Oracle(oracle_folder or folder).assert_driver_agrees(driver, prompt, num_tokens)


def tokens_of_transformers(folder, prompt, count):
    oracle = load_oracle(folder)
    oracle.generation_config.eos_token_id = None
    given = torch.tensor([prompt])  # without a mask, it would hide the tokens that can also pad
    tokens = oracle.generate(
        given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False
    )
    return tuple(tokens[0, len(prompt) :].tolist())
