"""Compares a pod's tokens and log-probabilities with transformers'."""

import json
import re
from functools import partial

import numpy as np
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
        self._choices = {}  # of the last forward, by layer
        for name, module in self._model.named_modules():
            if match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):
                module.register_forward_pre_hook(partial(self._note_choices, int(match[1])))

    def _note_choices(self, layer, module, arguments):
        """Experts are given the hidden rows, and then each row's choices."""
        self._choices[layer] = arguments[1].numpy()

    def _last_routes(self):
        """Without the last token's. A dense layer has zeros."""
        dense, config = 0 * next(iter(self._choices.values())), self._model.config.get_text_config()
        return np.stack([self._choices.get(layer, dense) for layer in range(config.num_hidden_layers)], 1)[
            :-1
        ]

    def routes(self, token_ids):
        """Each token's are in the order of the family's own code, which for some is none."""
        with torch.no_grad():
            self._model(torch.tensor([token_ids]))
        return self._last_routes()

    def assert_agrees(self, prompt, prompt_entries, answer_entries, routes=None):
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
        if routes is not None:
            np.testing.assert_array_equal(np.sort(routes), np.sort(self._last_routes()))

    def assert_driver_agrees(self, driver, prompt, num_tokens, chunk=50):
        job = driver.run(prompt, max_tokens=num_tokens, chunk=chunk, logprobs=3, prompt_logprobs=3)
        assert len(driver.tokens(job)) == num_tokens
        routes = driver.routes(job) if driver.scheduler.routes else None
        self.assert_agrees(
            prompt, driver.scores(job), [token.logprobs for token in driver.tokens(job)], routes
        )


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
