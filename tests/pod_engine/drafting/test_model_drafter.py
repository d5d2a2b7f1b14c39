"""Both kinds of drafter under random traffic: hits, forks, stops, preemption and steps planned ahead."""

import random

import pytest
import torch

from support.checkpoints import make_tiny, random_prompt
from support.drafters import FEW_TOKENS, DraftLog, ModelOracle, make_mtp, mtp_oracle
from support.engine import Driver
from support.families import SHAPES


class RunsBesideHost:
    """Has the engine plan each step during the one before, as for a GPU, but with the quick kernels."""

    runs_beside_host = True

    def __init__(self, forward):
        self._forward = forward

    def __getattr__(self, name):
        return getattr(self._forward, name)

    def prepare(self, spans):
        self._spans = spans

    def launch(self, token_ids=(), **options):
        for span, token_id in zip(self._spans, token_ids, strict=False):
            span.token_ids = [token_id]
        self._forward.prepare(self._spans)
        return self._forward.launch(**options)


@pytest.mark.parametrize(
    ("family", "source"),
    [("qwen3_5_text", "model"), ("gemma3_text", "model"), ("qwen3_5_text", "mtp"), ("deepseek_v3", "mtp")],
)
def test_in_a_crowded_pool_the_tokens_are_the_targets_and_the_draft_logits_the_oracles(
    tmp_path, family, source
):
    if source == "mtp":
        target = make_mtp(tmp_path, family)
        oracle, settings = mtp_oracle(target), {"mtp": True}
    else:
        target, draft = (make_tiny(tmp_path / str(n), family, seed=n, **SHAPES[family][0]) for n in range(2))
        oracle, settings = ModelOracle(draft), {"draft_model": str(draft)}
    driver = Driver.real(target, page_size=4, kv_cache_tokens=256, **settings)
    plain, log, draws = Driver.real(target, draft_tokens=0), DraftLog(driver.scheduler), random.Random(1)
    driver.runner.forward, driver.max_steps = RunsBesideHost(driver.runner.forward), 3
    driver.scheduler.drafting.costs.allow = lambda _: draws.random() < 0.5

    for number in range(16):
        prompt = random_prompt(draws.randrange(30)) + random_prompt(draws.randrange(1, 90), number + 1)
        options = {"max_tokens": draws.randrange(1, 30), "n": draws.choice([1, 1, 3]), "chunk": 40}
        options |= FEW_TOKENS | {"stop_token_ids": draws.choice([(), (), (5,)])}
        for each in (driver, plain):
            each.submit(str(number), prompt, **options)
        for _ in range(draws.choice([0, 0, 2, 12])):
            driver.step()
    driver.finish()
    plain.finish()

    for job_id in plain.events:
        for choice in range(3):
            assert driver.token_ids(job_id, choice) == plain.token_ids(job_id, choice)
    assert driver.scheduler.load().pauses
    assert driver.num_overlapped
    assert 0 < log.counts.accepted_tokens < log.counts.drafted_tokens
    assert all(
        torch.stack(rows).isfinite().all() for _, rows in log.rounds.values()
    )  # no freed place was read
    log.assert_agrees(oracle, every=len(log.rounds) // 6)
