"""Continuous batching: submit jobs, plan a forward, advance by its results."""

import bisect
import itertools
from operator import attrgetter

from kvrelay_core.report import Load
from kvrelay_core.request import ChunkPolicy, Failure, PromptReport, Scores, Token
from pod_engine.cache.allocator import Slots
from pod_engine.cache.pages import Pages
from pod_engine.scheduler.chunking import cut_chunks
from pod_engine.scheduler.plan import Computed, Event, Plan, Recalled, Reserved, Span, SpanResult
from pod_engine.scheduler.sequence import Job, Sequence, State

# Short prompts go first, but one prefill forward in so many is in arrival order, so none waits for ever.
_ARRIVAL_ORDER_PERIOD = 4

_seniority = attrgetter("seniority")


class Scheduler:
    """Every job must fit in the pool on its own. Calls that name a job that has ended do nothing."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self._jobs: dict[str, list[Sequence]] = {}  # the unfinished choices of each
        self._waiting: list[Sequence] = []  # both in order of seniority
        self._running: list[Sequence] = []
        self._events: list[tuple[str, Event]] = []
        self._arrivals = itertools.count()
        self._prefill_forwards = itertools.count(1)
        self._num_pauses = 0

    def submit(self, job: Job, policy: ChunkPolicy) -> None:
        self._jobs[job.id] = []
        self._enqueue(Sequence(job, next(self._arrivals), 0, policy, self.pages.page_size))

    def set_chunk_policy(self, job_id: str, policy: ChunkPolicy) -> None:
        for sequence in self._jobs.get(job_id, ()):
            sequence.chunk_policy = policy

    def end_transfer(self, job_id: str, num_tokens: int) -> None:
        """A receiving job has its first `num_tokens` now. It computes whatever is missing itself."""
        for sequence in list(self._jobs.get(job_id, ())):
            sequence.move_to(State.RUNNING, sequence.holding)
            sequence.advance_to(num_tokens)
            sequence.num_scored = num_tokens
            self._settle(sequence)

    def cancel(self, job_id: str, choice: int | None = None) -> None:
        """End a job or one of its choices. No transfer may touch its slots from here on."""
        for sequence in list(self._jobs.get(job_id, ())):
            if choice in (None, sequence.choice):
                self._finish(sequence)

    def plan(self) -> Plan:
        self._grow()
        for sequence in self._running:
            if sequence.state is State.RUNNING and sequence.num_prefill_left:
                self._settle(sequence)  # another sequence may have computed its next pages
        copies = self._admit()
        return Plan(self._pick(), copies)

    def advance(self, plan: Plan, results: list[SpanResult]) -> None:
        for span, result in zip(plan.spans, results, strict=True):
            sequence = span.sequence
            if sequence.state is State.FINISHED:  # another of its job's choices has just failed
                continue
            if span.decodes and result.token_id is None:
                self._emit(sequence, Failure("the model's logits are NaN or infinite"))
                self.cancel(sequence.job.id)
                continue
            sequence.advance_to(span.end)
            if not sequence.prompt_done and span.num_prefill:
                sequence.chunks.append(span.num_prefill)
            if result.scores:
                sequence.num_scored += len(result.scores)
                self._emit(sequence, Scores(result.scores))
            self._settle(sequence)
            if result.token_id is not None:
                sequence.token_ids.append(result.token_id)
                reason = sequence.finish_reason()
                self._emit(sequence, Token(sequence.choice, result.token_id, result.logprobs, reason))
                if reason:
                    self._finish(sequence)

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            backlog_tokens=sum(
                sequence.num_prefill_left
                for sequence in itertools.chain(self._running, self._waiting)
                if not _expects_transfer(sequence)
            ),
            pages=self.pages.counts(),
            pauses=self._num_pauses,
            request_ids=tuple(self._jobs),
            decoding_ids=tuple(
                job_id
                for job_id, (first, *_) in self._jobs.items()
                if first.prompt_done and first.job.kind != "export"
            ),
        )

    def _grow(self) -> None:
        """Give each decode row its slot, oldest first, pausing the youngest sequences if pages run out."""
        for sequence in list(self._running):
            while sequence.has_pages and not self.pages.grow(sequence.holding, sequence.num_slots_needed):
                youngest = next(other for other in reversed(self._running) if other.job.kind != "export")
                if youngest.state is State.RECEIVING:
                    # Its pages are ours once its transfer has stopped. Until then this row sits out.
                    if not youngest.recalled:
                        self._emit(youngest, Recalled())
                    youngest.recalled = True
                    break
                self._pause(youngest)

    def _admit(self) -> list[tuple[Slots, Slots]]:
        """Admit in order of seniority. A whole prompt is reserved at once, so none gets stuck half done."""
        copies = []
        while self._waiting:
            sequence = self._waiting[0]
            holding = self.pages.acquire(sequence.hashes, sequence.num_readable, sequence.num_slots_needed)
            if holding is None:
                break
            bisect.insort(self._running, self._waiting.pop(0), key=_seniority)
            start, end = self.pages.num_shared_tokens(holding), sequence.prefill_end
            receives = _expects_transfer(sequence) and start < end
            sequence.move_to(State.RECEIVING if receives else State.RUNNING, holding)
            sequence.advance_to(start, cached=True)
            if receives:
                self._emit(sequence, Reserved(start, holding.index.read(start, end)))
                continue
            siblings = (other for other in self._jobs[sequence.job.id] if other.num_computed >= end)
            if start < end and (sibling := next(siblings, None)):
                copies.append((sibling.holding.index.read(start, end), holding.index.read(start, end)))
                sequence.advance_to(end)
            else:
                self._settle(sequence)
        return copies

    def _pick(self) -> list[Span]:
        runnable = [
            sequence
            for sequence in self._running
            if sequence.state is State.RUNNING
            and sequence.holding.index.num_slots >= sequence.num_slots_needed
        ]
        spans = [Span(s, s.num_computed, 0, decodes=True) for s in runnable if not s.num_prefill_left]
        if queue := [sequence for sequence in runnable if sequence.num_prefill_left]:
            if next(self._prefill_forwards) % _ARRIVAL_ORDER_PERIOD:
                queue.sort(key=attrgetter("num_prefill_left"))
            spans += cut_chunks(
                queue,
                contended=bool(spans),
                page_size=self.pages.page_size,
                max_tokens=self.pages.table.width,
            )
        return spans

    def _settle(self, sequence: Sequence) -> None:
        """Trade pages with the prefix cache, and announce how far the prompt has come."""
        self.pages.share(sequence.holding, sequence.hashes, sequence.num_computed, sequence.num_readable)
        sequence.advance_to(self.pages.num_shared_tokens(sequence.holding), cached=True)
        if sequence.prompt_done:
            return
        sequence.prompt_done = sequence.num_computed >= sequence.prefill_end
        if sequence.job.kind == "export":
            self._export(sequence)
        elif sequence.prompt_done:
            self._emit(sequence, PromptReport(sequence.num_cached_tokens, tuple(sequence.chunks)))
            job, policy = sequence.job, sequence.chunk_policy
            for choice in range(1, job.rules.n):
                self._enqueue(Sequence(job, sequence.arrival, choice, policy, self.pages.page_size))

    def _export(self, sequence: Sequence) -> None:
        # A transfer gets only slots that can't be swapped for a duplicate and freed under it: those that
        # the cache owns, and at the end the partial page.
        start, end = sequence.num_exported, self.pages.num_shared_tokens(sequence.holding)
        if sequence.prompt_done:
            end = sequence.prefill_end
            sequence.move_to(State.SENDING, sequence.holding)
        if start < end:
            slots = sequence.holding.index.read(start, end)
            self._emit(sequence, Computed(start, slots, tuple(sequence.chunks), sequence.num_cached_tokens))
            sequence.num_exported, sequence.chunks = end, []

    def _enqueue(self, sequence: Sequence) -> None:
        self._jobs[sequence.job.id].append(sequence)
        bisect.insort(self._waiting, sequence, key=_seniority)

    def _pause(self, sequence: Sequence) -> None:
        self._leave(sequence, State.PAUSED)
        bisect.insort(self._waiting, sequence, key=_seniority)
        self._num_pauses += 1

    def _finish(self, sequence: Sequence) -> None:
        self._leave(sequence, State.FINISHED)
        choices = self._jobs[sequence.job.id]
        choices.remove(sequence)
        if not choices:
            del self._jobs[sequence.job.id]

    def _leave(self, sequence: Sequence, state: State) -> None:
        if sequence.has_pages:
            self.pages.release(sequence.holding)
        (self._running if sequence.has_pages else self._waiting).remove(sequence)
        sequence.move_to(state, None)

    def _emit(self, sequence: Sequence, event: Event) -> None:
        self._events.append((sequence.job.id, event))


def _expects_transfer(sequence: Sequence) -> bool:
    return (
        sequence.job.kind == "receive"
        and sequence.choice == 0
        and sequence.state in (State.WAITING, State.RECEIVING)
    )
