"""Drives the real scheduler on the test's own thread, with a real model or with a stand-in."""

from collections import defaultdict

import numpy as np
import torch

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.request import ChunkPolicy, PromptReport, Rules, Scores, Token
from kvrelay_core.settings import PodSettings
from pod_engine.cache.allocator import Allocator
from pod_engine.cache.pages import Pages
from pod_engine.cache.request_table import RequestTable
from pod_engine.loader import load_model
from pod_engine.scheduler.plan import SpanResult
from pod_engine.scheduler.scheduler import Scheduler
from pod_engine.scheduler.sequence import Job


def load(folder, **settings):
    """Every page is filled with NaN when it is freed, so that a stale read shows in the tokens."""
    settings = PodSettings(**{"threads": 1, "kv_cache_tokens": 4096} | settings)
    model = load_model(open_checkpoint(str(folder), weights=True), settings)
    pool = model.runner.pool

    def poison(slots):
        pool.write(slots, torch.full((len(slots), *pool.shape.dims), torch.nan, dtype=pool.shape.dtype))

    _on_free(model.scheduler.pages.allocator, poison)
    return model


def _on_free(allocator, callback):
    free = allocator.free

    def free_and_tell(slots):
        free(slots)
        callback(slots)

    allocator.free = free_and_tell


class Driver:
    def __init__(self, scheduler, runner):
        self.scheduler = scheduler
        self.runner = runner
        self.events = defaultdict(list)
        self.forwards = []  # of each: its prefill tokens by job id

    @classmethod
    def real(cls, folder, **settings):
        model = load(folder, **settings)
        return cls(model.scheduler, model.runner)

    @classmethod
    def fake(cls, pool_tokens=16384, page_size=16, mode="page", rows=64):
        table = RequestTable(rows, pool_tokens, page_size)
        pages = Pages(Allocator(pool_tokens // page_size, page_size), table, mode)
        return cls(Scheduler(pages), CheckingRunner(pages))

    def submit(self, job_id, prompt, *, chunk=0, kind="generate", held=0, **rules):
        rules = Rules(**{"max_tokens": 8, "temperature": 0} | rules)
        self.scheduler.submit(Job(job_id, tuple(prompt), rules, kind, held), ChunkPolicy(chunk, chunk))

    def step(self):
        """Return whether there was a forward."""
        plan = self.scheduler.plan()
        if plan.spans:
            self.forwards.append({s.sequence.job.id: s.num_prefill for s in plan.spans if s.num_prefill})
            self.scheduler.advance(plan, self.runner.run(plan))
        for job_id, event in self.scheduler.take_events():
            self.events[job_id].append(event)
        return bool(plan.spans)

    def finish(self):
        while self.step():
            pass
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.pages.held, load.request_ids) == (0, 0, 0, ())

    def run(self, prompt, **options):
        job_id = f"run-{len(self.events)}"
        self.submit(job_id, prompt, **options)
        self.finish()
        return job_id

    def of_type(self, job_id, event_type):
        return [event for event in self.events[job_id] if isinstance(event, event_type)]

    def tokens(self, job_id, choice=0):
        return [token for token in self.of_type(job_id, Token) if token.choice == choice]

    def token_ids(self, job_id, choice=0):
        return [token.token_id for token in self.tokens(job_id, choice)]

    def scores(self, job_id):
        return [entry for scores in self.of_type(job_id, Scores) for entry in scores.logprobs]

    def report(self, job_id):
        (report,) = self.of_type(job_id, PromptReport)
        return report


def fingerprints(token_ids):
    """What the stand-in stores for each position: a number that depends on every token up to it."""
    values = [0]
    for token_id in token_ids:
        values.append((values[-1] * 1000003 + token_id + 1) % (2**61 - 1))
    return np.array(values[1:], np.int64)


def fake_answer(prompt, length, choice=0):
    token_ids = list(prompt)
    for _ in range(length):
        token_ids.append(int(fingerprints(token_ids)[-1] + choice) % 3)
    return token_ids[len(prompt) :]


class CheckingRunner:
    """Stands in for a model. It fails if a row reads a slot that doesn't hold its own prefix."""

    def __init__(self, pages):
        self.pool = np.full((pages.allocator.num_pages + 1) * pages.page_size, -1, np.int64)
        self._table = pages.table
        _on_free(pages.allocator, lambda slots: self.pool.put(slots, -1))

    def run(self, plan):
        for source, target in plan.copies:
            self.pool[target] = self.pool[source]
        table, results = self._table.flush(), []
        for span in plan.spans:
            sequence = span.sequence
            slots = table[sequence.holding.index.row, : span.end]
            expected = fingerprints(sequence.token_ids[: span.end])
            assert (self.pool[slots[: span.start]] == expected[: span.start]).all()
            assert (self.pool[slots[span.start :]] == -1).all(), "a row would overwrite a live slot"
            self.pool[slots[span.start :]] = expected[span.start :]
            token_id = int(expected[-1] + sequence.choice) % 3 if span.decodes else None
            results.append(SpanResult(token_id, scores=tuple(span.scored_positions)))
        return results
