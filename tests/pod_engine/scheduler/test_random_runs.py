"""Random mixes of jobs, transfers and cancels in a small pool, checked after every move."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kvrelay_core.request import ChunkPolicy, PromptReport
from pod_engine.scheduler.plan import Computed, Reserved
from support.engine import Driver, fake_answer, fingerprints, scripted_drafting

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
    )
    def start(self, size, mode, num_states, drafts, max_steps):
        drafting = scripted_drafting(lambda prompt: fake_answer(prompt, 20)) if drafts else None
        self.driver = Driver.fake(POOL_TOKENS, size, mode, 5, num_states, drafting)
        self.driver.runner.runs_beside_host, self.driver.max_steps = max_steps > 1, max_steps
        self.scheduler, self.size = self.driver.scheduler, size
        self.jobs, self.cancelled, self.received = {}, set(), set()

    @rule(
        prompt=PROMPTS,
        kind=st.sampled_from(["generate", "generate", "receive", "export"]),
        length=st.integers(1, 18),
        n=st.integers(1, 3),
        chunk=st.sampled_from([0, 1, 5]),
        scoring=st.sampled_from([None, None, 0]),
        held=st.integers(0, 30),
    )
    def submit(self, prompt, kind, length, n, chunk, scoring, held):
        job_id = str(len(self.jobs))
        exports = kind == "export"
        job = {"kind": kind, "max_tokens": length, "n": 1 if exports else n, "prompt_logprobs": scoring}
        job["held"] = held % (len(prompt) - 1) if exports and scoring is None else 0
        self.jobs[job_id] = prompt, job
        self.driver.submit(job_id, prompt, chunk=chunk, **job)

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            self.driver.step()
            self.each_page_has_one_owner()

    @rule(job=st.integers(0, 9))
    def cancel(self, job):
        if str(job) in self.jobs:
            self.scheduler.cancel(str(job))
            self.cancelled.add(str(job))

    @rule(job=st.integers(0, 9), size=st.integers(0, 7))
    def revise(self, job, size):
        self.scheduler.set_chunk_policy(str(job), ChunkPolicy(size, size))

    @rule(missing=st.sampled_from([0, 0, 1, 7]))
    def end_transfers(self, missing):
        for job_id in sorted(self.jobs.keys() - self.cancelled - self.received):
            for reserved in self.driver.of_type(job_id, Reserved):
                slots = reserved.slots[: max(0, len(reserved.slots) - missing)]
                end = reserved.start + len(slots)
                assert (self.driver.runner.pool[slots] == -1).all()
                self.driver.runner.pool[slots] = fingerprints(self.jobs[job_id][0])[reserved.start : end]
                if self.jobs[job_id][1]["prompt_logprobs"] is not None:
                    self.jobs[job_id][1]["scored_elsewhere"] = end
                if reserved.state and not missing:
                    assert self.driver.runner.states[reserved.state] == -1
                    self.driver.runner.states[reserved.state] = fingerprints(self.jobs[job_id][0])[-2]
                self.scheduler.end_transfer(job_id, end, whole=not missing)
                self.received.add(job_id)

    @invariant()
    def each_page_has_one_owner(self):
        pages, own, locked = self.scheduler.pages, [], set()
        for sequence in self.scheduler._running:
            index, depth = sequence.allocation.index, sequence.allocation.tip.depth
            starts = index.read(0, index.num_slots)[:: self.size].tolist()
            assert starts[:depth] == [pages.cache.find(sequence.hashes[page]).start for page in range(depth)]
            locked.update(starts[:depth])
            own += starts[depth:]
        cached = [node.start for node in pages.cache._nodes.values()]
        everything = list(range(self.size, POOL_TOKENS + 1, self.size))
        assert sorted(own + cached + pages.allocator._free_starts) == everything
        assert pages.counts().held == len(own) + len(locked)

    @invariant()
    def exported_slots_stay_as_announced(self):
        for job_id in self.jobs.keys() - self.cancelled:
            prompt, job = self.jobs[job_id]
            position = job["held"]
            for event in self.driver.of_type(job_id, Computed):
                assert event.start == position
                position += len(event.slots)
                assert (
                    self.driver.runner.pool[event.slots] == fingerprints(prompt)[event.start : position]
                ).all()

                assert not event.state or self.driver.runner.states[event.state] == fingerprints(prompt)[-2]
                assert bool(event.state) == (event.last and bool(self.scheduler.pages.states))

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        for _ in range(len(self.jobs) + 1):  # each round frees the pool for at least one more job
            while self.driver.step():
                pass
            self.end_transfers(0)
            self.exported_slots_stay_as_announced()
            for job_id in self.jobs:
                if any(event.last for event in self.driver.of_type(job_id, Computed)):
                    self.cancel(job_id)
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
TestRandomRuns.settings = settings(max_examples=500, stateful_step_count=40)
