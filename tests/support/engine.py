"""Drives the real scheduler on the test's own thread, with a real model or with a stand-in."""

import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.ranks import Ranks
from kvrelay_core.request import ChunkPolicy, PromptReport, PromptRoutes, SamplingParams, Scores, Token
from kvrelay_core.settings import PodSettings
from pod_engine.cache.manager import CacheManager, PagedPool
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import NO_STATE
from pod_engine.execution.steps import run_steps
from pod_engine.loading.loader import load_model
from pod_engine.sampling.masks import fetch_masks
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.plan import SpanResult
from pod_engine.scheduler.scheduler import Scheduler
from pod_engine.scheduler.sequence import Destination, Job, SharedPolicy
from support.grammars import InlineProcess
from support.kv_rows import nan_rows


def pod_settings(**settings):
    return PodSettings(**{"device": "cpu", "threads": 1, "kv_cache_tokens": 4096} | settings)


def load(folder, ranks=None, **settings):
    """Every page and state is filled with NaN when it is freed, so that a stale read shows in the tokens."""
    settings = pod_settings(**settings)
    checkpoint = open_checkpoint(
        str(folder), weights=True, own_table=not settings.ngram_table, max_model_len=settings.max_model_len
    )
    model = load_model(checkpoint, settings, ranks or Ranks())
    context, cache = model.runner.context, model.scheduler.cache

    def poison(pool, slots):
        pool.write(slots, nan_rows(pool.shape, len(slots)))

    for group, pool in zip(cache.paged, context.pools, strict=True):
        _on_free(group.allocator, functools.partial(poison, pool))
    context.states[NO_STATE] = torch.nan
    _on_state_free(cache.states, lambda state: context.states[state].fill_(torch.nan))
    return model


def _on_state_free(states, callback):
    class Free(list):
        def append(self, state):
            super().append(state)
            callback(state)

    if states:
        states._free = Free(states._free)


def assert_only_snapshots_hold_states(cache):
    if states := cache.states:
        kept = [each.start for each in states._snapshots.values()]
        assert sorted(states._free + kept) == list(range(1, len(states._holders)))
    for full in (group for group in cache.paged if not (group.lookback or group.may_lag)):
        # No entry outlives its full page.
        assert all(map(full.cache.find, states._snapshots if states else ()))
        assert all(full.cache.find(name) for group in cache.paged if group.lookback for name in group.pages)


class ScriptedDrafter:
    """Drafts from `answer_of(prompt)`, but gets the token at every `period`th position wrong."""

    def __init__(self, answer_of, period, prompt):
        self._length = len(prompt)
        script = [*prompt, *answer_of(prompt)]
        self._script = [abs(token - (at % period == 0)) for at, token in enumerate(script)]

    def __len__(self):
        return self._length

    def extend(self, generated):
        self._length += len(generated)

    def propose(self, max_tokens, min_chance):
        return self._script[self._length :][:max_tokens]


def scripted_drafting(answer_of, period=7, side_input=None):
    return Drafting(
        4, 0, side_input and side_input.prefetch, functools.partial(ScriptedDrafter, answer_of, period)
    )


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
        self.policies = {}
        self.forwards = []  # of each: its prefill tokens by job id
        self.max_steps = 1000  # in one `step`, if the runner prepares each during the one before
        self.num_overlapped = 0
        self.is_late = lambda: False  # whether a grammar misses this wait
        self.late_grammars = []  # with their processes, until `wake`

    @classmethod
    def real(cls, folder, **settings):
        model = load(folder, **settings)
        return cls(model.scheduler, model.runner)

    @classmethod
    def fake(
        cls,
        pool_tokens=16384,
        page_size=16,
        mode="page",
        rows=64,
        num_states=0,
        drafting=None,
        windows=(None,),
        window_tokens=None,
    ):
        """There is a paged group for each of `windows`."""
        longest = 16384 if all(windows) else pool_tokens
        pools = [
            PagedPool(
                ((w and window_tokens) or pool_tokens) // page_size, RequestTable(rows, longest, page_size), w
            )
            for w in windows
        ]
        cache = CacheManager(pools, mode, num_states)
        return cls(
            Scheduler(cache, drafting or Drafting(0, 0), longest), CheckingRunner(cache, windows, num_states)
        )

    def submit(self, job_id, prompt, *, chunk=0, kind="generate", held=0, matcher=None, batch="", **params):
        params, cache = SamplingParams(**{"max_tokens": 8, "temperature": 0} | params), self.scheduler.cache
        if self.scheduler.routes and params.routed_experts_prompt_start is None:
            params = replace(params, routed_experts_prompt_start=0)
        destination = Destination((held,) * len(cache.paged) + (0,) * bool(cache.states), held)
        self.policies[job_id] = policy = SharedPolicy(ChunkPolicy(chunk, chunk))
        grammar = matcher and self._grammar(InlineProcess(matcher, params, lambda: self.is_late()))
        self.scheduler.submit(
            Job(job_id, tuple(prompt), params, kind, destination, grammar, batch_id=batch), policy
        )

    def _grammar(self, process):
        grammar = RemoteGrammar(process, lambda: self.late_grammars.append((grammar, process)))
        return grammar

    def wake(self):
        """Return whether any grammar was late."""
        late, self.late_grammars = self.late_grammars, []
        for grammar, process in late:
            process.has_finished = True
            grammar.take_back()
            self.scheduler.wake(grammar)
        return bool(late)

    def step(self):
        """Return whether there was a forward."""
        plan = self.scheduler.plan()
        last = len(self.forwards) + self.max_steps - 1
        if plan.spans:
            for done, more in run_steps(self.scheduler, self.runner, plan, lambda: len(self.forwards) < last):
                self.forwards.append({s.sequence.job.id: s.num_prefill for s in done.spans if s.num_prefill})
                self.num_overlapped += more
        for job_id, event in self.scheduler.take_events():
            self.events[job_id].append(event)
        return bool(plan.spans)

    def finish(self):
        while self.step() or self.wake():
            pass
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.backlog_tokens, load.pages.held) == (0, 0, 0, 0)
        assert not self.scheduler._jobs
        assert not self.scheduler._waiting._batches
        assert_only_snapshots_hold_states(self.scheduler.cache)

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

    def routes(self, job_id, choice=0):
        pieces = self.of_type(job_id, PromptRoutes)
        data = b"".join(
            [*(each.data for each in pieces), *(each.routes for each in self.tokens(job_id, choice))]
        )
        return np.frombuffer(data, f"u{pieces[0].expert_bytes}").reshape(
            -1, pieces[0].num_layers, pieces[0].top_k
        )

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
    """Stands in for a model. It fails if a row reads a slot or a state that doesn't hold its own prefix."""

    def __init__(self, cache, windows, num_states):
        self.pools = [
            np.full((group.allocator.num_pages + 1) * cache.page_size, -1, np.int64) for group in cache.paged
        ]
        self.states = np.full(num_states + 1, -1, np.int64)
        self.places = [*self.pools, self.states]  # by group
        self.forward, self.runs_beside_host = self, False
        self._cache, self._windows = cache, windows
        for group, pool in zip(cache.paged, self.pools, strict=True):
            _on_free(group.allocator, lambda slots, pool=pool: pool.put(slots, -1))
        _on_state_free(cache.states, lambda state: self.states.put(state, -1))

    def expected_in(self, region, prompt):
        """What a transfer of this prompt carries."""
        values = fingerprints(prompt)
        return values[-2:-1] if region.group == len(self.pools) else values[region.start : region.end]

    def fill(self, region, prompt):
        assert (self.places[region.group][region.places] == -1).all(), (
            "a transfer would overwrite a live place"
        )
        self.places[region.group][region.places] = self.expected_in(region, prompt)

    def run(self, plan):
        return self.choose_tokens(plan, self.launch(plan))()

    def prepare(self, spans):
        pass

    def launch(self, plan, token_ids=()):
        for group, source, target in plan.copies:
            self.pools[group][target] = self.pools[group][source]
        return [self._run(span, list(token_ids[at : at + 1])) for at, span in enumerate(plan.spans)]

    def choose_tokens(self, plan, results):
        fetch_masks(plan.spans)
        for span, result in zip(plan.spans, results, strict=True):
            if span.lacks_mask:
                result.tokens, result.lacks_mask = [], True
        return lambda: results

    def _run(self, span, late_token):
        sequence = span.sequence
        expected = fingerprints(sequence.token_ids[: span.end] + late_token + span.drafts)
        for group, own in enumerate(sequence.allocation.pages):
            pool, slots = self.pools[group], self._cache.paged[group].table.flush()[own.index.row, : span.end]
            first = max(0, span.start + 1 - (self._windows[group] or 2**31))
            stored = min(max(span.start, own.num_shared_tokens), span.end)
            assert own.index.num_slots >= span.end
            assert stored == span.start or (self._cache.lookback and span.num_prefill)
            assert (pool[slots[first:stored]] == expected[first:stored]).all()
            pool[slots[stored:]] = expected[stored:]
        if self._cache.states:
            assert span.start == 0 or self.states[span.first_state] == expected[span.start - 1]
            for length, state in span.states.items():
                assert span.start < length <= span.end
                assert self.states[state] == -1, "a forward would overwrite a live state"
                self.states[state] = expected[length - 1]

        result = SpanResult(scores=tuple(span.scored_positions))
        for value, draft in zip(expected[span.drafts_start - 1 :], [*span.drafts, None], strict=True):
            if span.decodes:
                result.tokens.append((int(value + sequence.choice) % 3, None))
                if result.tokens[-1][0] != draft:
                    break
        return result
