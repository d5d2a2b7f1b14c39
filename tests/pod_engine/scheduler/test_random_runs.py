"""Random mixes of jobs, transfers, tiers and cancels in a small pool, checked after every move."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kvrelay_core.request import ChunkPolicy, PromptReport
from pod_engine.scheduler.plan import Computed, Reserved
from support.engine import Driver, fake_answer, scripted_drafting
from support.grammars import AllowAll
from support.tiers import FakeTiers

POOL_TOKENS = 48
# Few stems and few token values, so that prompts share prefixes and answers collide.
PROMPTS = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(0, 24),
    st.lists(st.integers(0, 1), min_size=2, max_size=6),
)


class RandomRun(RuleBasedStateMachine):
    @initialize(
        size=st.sampled_from([1, 3, 4, 16]),
        mode=st.sampled_from(["token", "page", "device"]),
        num_states=st.sampled_from([0, 0, 10, 14, 99]),
        drafts=st.booleans(),
        max_steps=st.sampled_from([1, 2, 9]),
        windows=st.sampled_from(
            [(None,), (None,), (1,), (5,), (16,), (7, None), (None, 2, 9), (5, None, None)]
        ),
        lateness=st.lists(st.booleans(), min_size=1, max_size=5),
        has_tiers=st.booleans(),
    )
    def start(self, size, mode, num_states, drafts, max_steps, windows, lateness, has_tiers):
        drafting = scripted_drafting(lambda prompt: fake_answer(prompt, 20)) if drafts else None
        self.driver = Driver.fake(POOL_TOKENS, size, mode, 5, num_states, drafting, windows)
        self.driver.runner.runs_beside_host, self.driver.max_steps = max_steps > 1, max_steps
        self.driver.is_late = itertools.cycle(lateness).__next__
        self.tiers = FakeTiers(self.driver) if has_tiers else None
        self.slides = all(windows)
        self.scheduler, self.size = self.driver.scheduler, size
        self.jobs, self.cancelled, self.received, self.prompts = {}, set(), set(), []

    @rule(
        prompt=PROMPTS,
        kind=st.sampled_from(["generate", "generate", "receive", "export"]),
        length=st.integers(0, 18),
        n=st.integers(1, 3),
        chunk=st.sampled_from([0, 1, 5]),
        scoring=st.sampled_from([None, None, 0]),
        held=st.integers(0, 30),
        batch=st.sampled_from([("", 0), ("", 0), ("", -1), ("", 2), ("list", 0), ("late list", 1)]),
        matcher=st.sampled_from([None, None, AllowAll(3)]),
    )
    def submit(self, prompt, kind, length, n, chunk, scoring, held, batch, matcher):
        job_id = str(len(self.jobs))
        self.prompts.append(prompt)
        prompt = prompt * (3 if self.slides and len(prompt) % 2 else 1)  # longer than the pool
        exports = kind == "export"
        job = {"kind": kind, "max_tokens": length, "n": 1 if exports else n, "prompt_logprobs": scoring}
        job["held"] = held % (len(prompt) - 1) if exports and scoring is None else 0
        job["matcher"] = None if exports else matcher
        self.jobs[job_id] = prompt, job
        self.driver.submit(job_id, prompt, chunk=chunk, batch=batch[0], priority=batch[1], **job)

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            self.driver.step()
            self.each_page_has_one_owner()

    @rule()
    def wake(self):
        self.driver.wake()

    @rule(order=st.lists(st.integers(0, 3), max_size=4), num_missing=st.sampled_from([0, 0, 1]))
    def finish_tier_work(self, order, num_missing):
        for at in order:
            if self.tiers and self.tiers.pending:
                self.tiers.finish(at, num_missing)

    @rule(job=st.integers(0, 9))
    def repeat_after_eviction(self, job):
        if self.tiers and str(job) in self.jobs:
            self.run_out()
            for group in self.scheduler.cache.paged:
                group.allocator.free(group.alloc(group.num_available_pages))
            for n in (1, 2):
                self.submit(self.prompts[job], "generate", 18, n, 5, None, 0, ("", 0), None)

    def run_out(self):
        while self.driver.step() or self.driver.wake() or (self.tiers and self.tiers.pending):
            self.finish_tier_work([0], 0)

    @rule(job=st.integers(0, 9))
    def cancel(self, job):
        if str(job) in self.jobs:
            self.scheduler.cancel(str(job))
            self.cancelled.add(str(job))

    @rule(job=st.integers(0, 9), size=st.integers(0, 7))
    def revise(self, job, size):
        if policy := self.driver.policies.get(str(job)):
            policy.current = ChunkPolicy(size, size)

    @rule(missing=st.sampled_from([0, 0, 1, 7]))
    def end_transfers(self, missing):
        for job_id in sorted(self.jobs.keys() - self.cancelled - self.received):
            for reserved in self.driver.of_type(job_id, Reserved):
                prompt, job = self.jobs[job_id]
                for region in reserved.regions:
                    if len(places := region.places[: max(0, len(region.places) - missing)]):
                        self.driver.runner.fill(region._replace(places=places), prompt)
                end = max(reserved.num_cached, len(prompt) - 1 - missing)
                job["scored_elsewhere"] = 0 if job["prompt_logprobs"] is None else end
                self.scheduler.end_transfer(job_id, end, job["scored_elsewhere"])
                self.received.add(job_id)

    @invariant()
    def each_page_has_one_owner(self):
        tiering = self.scheduler.tiering
        allocations = {sequence.allocation for sequence in self.scheduler._running}
        allocations.update(
            tiering._lent.values(), (allocation for _, allocation in tiering._restores.values())
        )
        for group in self.scheduler.cache.paged:
            own, held = [], set()
            for allocation in allocations:
                pages = allocation.pages[group.number]
                starts = pages.index.read(0, pages.index.num_slots)[:: self.size].tolist()
                if group.lookback:
                    first, shared = (
                        pages._first,
                        {number: page.start for number, page in pages._cached.items()},
                    )
                else:
                    first, shared = (
                        0,
                        {at: group.cache.find(pages._hashes[at]).start for at in range(pages.tip.depth)},
                    )
                assert {number: starts[number] for number in shared} == shared
                held.update(shared.values())
                own += [
                    start for number, start in enumerate(starts) if number >= first and number not in shared
                ]
            cached = [
                entry.start for entry in (group.pages if group.lookback else group.cache._nodes).values()
            ]
            everything = list(range(self.size, POOL_TOKENS + 1, self.size))
            assert sorted(own + cached + group.allocator._free_starts) == everything
            assert group.counts().held == len(own) + len(held)

    @invariant()
    def exported_places_stay_as_announced(self):
        runner, cache = self.driver.runner, self.scheduler.cache
        for job_id in self.jobs.keys() - self.cancelled:
            (prompt, job), events = self.jobs[job_id], self.driver.of_type(job_id, Computed)
            end = len(prompt) - 1
            firsts = [group.lookback and group.first_needed(end) * self.size for group in cache.paged]
            positions = [max(first, job["held"]) for first in firsts] + [0] * bool(cache.states)
            for region in (region for event in events for region in event.regions):
                assert region.start == positions[region.group]
                positions[region.group] = region.end
                assert (
                    runner.places[region.group][region.places] == runner.expected_in(region, prompt)
                ).all()
            if events and events[-1].last:
                assert positions == [end] * len(cache.paged) + [1] * bool(cache.states)

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        for _ in range(len(self.jobs) + 1):  # each round frees the pool for at least one more job
            self.run_out()
            self.end_transfers(0)
            self.exported_places_stay_as_announced()
            for job_id in self.jobs:
                if any(event.last for event in self.driver.of_type(job_id, Computed)):
                    self.cancel(job_id)
        self.run_out()
        self.driver.finish()
        for job_id in self.jobs.keys() - self.cancelled:
            prompt, job = self.jobs[job_id]
            for choice in range(job["n"]):
                assert self.driver.token_ids(job_id, choice) == fake_answer(prompt, job["max_tokens"], choice)
            assert len(self.driver.of_type(job_id, PromptReport)) == 1
            if job["prompt_logprobs"] is not None:
                assert self.driver.scores(job_id) == list(
                    range(job.get("scored_elsewhere", 0), len(prompt) - 1)
                )


TestRandomRuns = RandomRun.TestCase
TestRandomRuns.settings = settings(max_examples=700, stateful_step_count=40)
