"""Continuous batching: submit jobs, plan a forward, advance by its results."""

import bisect
import itertools
import time
from dataclasses import replace
from operator import attrgetter

from kvrelay_core.report import Load
from kvrelay_core.request import Failure, Phase, PromptReport, Scores, Token
from pod_engine.cache.changes import Changes
from pod_engine.cache.group import Copy, Demand
from pod_engine.cache.manager import Allocation, CacheManager
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.scheduler import fairness
from pod_engine.scheduler.chunking import cut_chunks
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.plan import Computed, Event, Plan, Recalled, Reserved, Span, SpanResult
from pod_engine.scheduler.recurrence import Recurrence
from pod_engine.scheduler.routes import RouteReader
from pod_engine.scheduler.sequence import Job, Sequence, SharedPolicy, State
from pod_engine.scheduler.tiering import Restore, Restored, Save, Tiering

# Short prompts go first, but one prefill forward in so many is in arrival order, so none waits for ever.
_ARRIVAL_ORDER_PERIOD = 4

_seniority = attrgetter("seniority")


class Scheduler:
    """Every job must fit in the pool on its own. Calls that name a job that has ended do nothing."""

    def __init__(
        self, cache: CacheManager, drafting: Drafting, max_chunk: int, routes: RouteReader | None = None
    ) -> None:
        self.cache = cache
        self.routes = routes
        self._max_chunk = max_chunk
        self.drafting = drafting
        self._recurrence = Recurrence(cache.states) if cache.states else None
        self.tiering = Tiering(cache)
        self._jobs: dict[str, list[Sequence]] = {}  # the unfinished choices of each
        self.job_changes = Changes[str]()
        self._waiting = fairness.WaitingQueue()
        self._running: list[Sequence] = []  # in order of seniority
        self._events: list[tuple[str, Event]] = []
        self._arrivals = itertools.count()
        self._prefill_forwards = itertools.count(1)
        self._num_preemptions = 0
        self._planned_at = 0.0

    def submit(self, job: Job, policy: SharedPolicy) -> None:
        self._jobs[job.id] = []
        self.job_changes.note(job.id, stored=True)
        self._enqueue(Sequence(job, next(self._arrivals), job.choices[0], policy, self.cache.page_size))

    def end_transfer(self, job_id: str, num_tokens: int, num_scored: int) -> None:
        """A receiving job can go on from `num_tokens`, and computes whatever is missing itself."""
        for sequence in list(self._jobs.get(job_id, ())):
            sequence.num_scored = num_scored
            if self.cache.lookback and num_tokens < sequence.prefill_end:
                # A window or a state was reserved for the prompt's end, and is of no use before it.
                self._requeue(sequence)
                continue
            sequence.move_to(State.RUNNING, sequence.allocation)
            if sequence.allocation.lagging and num_tokens > sequence.num_computed:
                sequence.allocation.lagging.receive(num_tokens)
            sequence.advance_to(num_tokens)
            state = sequence.allocation.state
            self._settle(sequence, {num_tokens: state.incoming} if state else None)
            if state:
                state.stop_expecting()

    def end_restore(self, restore: Restore, restored: Restored) -> None:
        """Its sequence keeps its place."""
        sequence = self.tiering.end_restore(restore, restored)
        if sequence.state is State.RESTORING:
            # One that has only waited for a leader has another try.
            sequence.cache_tier, sequence.has_tried_tiers = restored.tier, not restore.leader
            self._requeue(sequence)
            if self._start(sequence, self.cache.match(sequence.demand(self._max_chunk)), None) is None:
                self._waiting.promise(sequence)

    def end_save(self, save: Save) -> None:
        self.tiering.end_save(save)

    def cancel(self, job_id: str, choice: int | None = None) -> None:
        """End a job or one of its choices. No transfer may touch its slots from here on."""
        for sequence in list(self._jobs.get(job_id, ())):
            if choice in (None, sequence.choice):
                self._finish(sequence)

    def wake(self, grammar: RemoteGrammar) -> None:
        """The rows that sat out for this grammar take part again."""
        for sequence in self._running:
            if sequence.job.grammar is grammar:
                sequence.awaits_mask = False

    def plan(self) -> Plan:
        self._planned_at = time.monotonic()
        self._grow()
        for sequence in list(self._running):
            if sequence.state is State.RUNNING and sequence.num_prefill_left:
                self._settle(sequence)  # another sequence may have computed its next pages
        copies = self._admit()
        spans = self._pick()
        self.drafting.propose(spans)
        self._make_room(spans)
        return Plan(spans, copies)

    def add_drafts(self, spans: list[Span]) -> None:
        """Before their plan runs: make room for the drafts that a model or a grammar has given these."""
        if self._recurrence:  # their states are chosen again
            self._recurrence.end_forward(spans)
            for span in spans:
                span.states.clear()
        self._make_room(spans)

    def plan_ahead(self, current: Plan) -> Plan | None:
        """While `current` runs: the same decode rows one token on, if nothing else is known to be due.

        Once `current` has its results, and before it advances, the new plan needs `confirm` or `abandon`.
        """
        sequences = [span.sequence for span in current.spans]
        if (
            any(
                span.num_prefill or span.drafts or span.sequence.num_tokens_left < 2 for span in current.spans
            )
            or len(sequences) < sum(sequence.can_run for sequence in self._running)
            or not all(span.sequence.allocation.grow(span.end + 1) for span in current.spans)
        ):
            return None
        spans = [Span(span.sequence, span.end, 0, decodes=True) for span in current.spans]
        if self._recurrence and not self._recurrence.assign_ahead(spans, current.spans):
            return None
        return Plan(spans)

    def confirm(self, ahead: Plan, results: list[SpanResult]) -> list[int] | None:
        """The tokens of its rows, or None if these results call for another plan."""
        token_ids = []
        for span, result in zip(ahead.spans, results, strict=True):
            if not result.tokens or result.tokens[0][0] in span.sequence.job.params.stop_token_ids:
                return None
            token_ids.append(result.tokens[0][0])
        return None if self.drafting.may_propose(ahead.spans, token_ids) else token_ids

    def abandon(self, ahead: Plan) -> None:
        if self._recurrence:
            self._recurrence.end_forward(ahead.spans)

    def advance(self, plan: Plan, results: list[SpanResult]) -> None:
        if self.routes:
            self.routes.add_to(results, plan.spans)
        for span, result in zip(plan.spans, results, strict=True):
            if span.sequence.state is State.FINISHED:  # another of its job's choices has just failed
                continue
            if result.lacks_mask:
                span.sequence.awaits_mask = True
            elif result.failure:
                self._fail(span.sequence, result.failure)
            else:
                self._advance(span, result)
        if self._recurrence:
            self._recurrence.end_forward(plan.spans)

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def load(self) -> Load:
        decoding = [each.job for each in self._running if each.prompt_done and each.job.kind != "export"]
        return Load(
            running=len(self._running),
            waiting=self._waiting.num_sequences,
            backlog_tokens=self._waiting.num_prefill_tokens
            + sum(sequence.num_own_prefill for sequence in self._running),
            pages=self.cache.counts(),
            pauses=self._num_preemptions,
            decoding_ids=tuple(dict.fromkeys(job.id for job in decoding)),
            decode_rows=len(decoding),
        )

    def _advance(self, span: Span, result: SpanResult) -> None:
        sequence, tokens = span.sequence, list[Token]()
        for index, (token_id, logprobs) in enumerate(result.tokens):
            finish_reason = sequence.append(token_id)
            drafted, accepted = 0 if index else len(span.drafts), span.drafts[index : index + 1] == [token_id]
            routes = result.routes[index] if result.routes else b""
            tokens.append(
                Token(sequence.choice, token_id, logprobs, finish_reason, drafted, accepted, routes)
            )
            if finish_reason:
                break
        if span.drafts:
            self.drafting.record(span, sum(token.accepted for token in tokens))
        # The rows of rejected drafts lie past this count, where nothing reads them.
        sequence.advance_to(span.start + span.num_prefill + len(tokens))
        if not sequence.prompt_done and span.num_prefill:
            sequence.chunks.append(span.num_prefill)
            if sequence.job.is_timed:
                self._emit(
                    sequence, Phase("prefill", self._planned_at, time.monotonic(), tokens=span.num_prefill)
                )
        if result.scores:
            sequence.num_scored += len(result.scores)
            self._emit(sequence, Scores(result.scores))
        self._settle(sequence, span.states)
        for token in tokens:
            self._emit(sequence, token)
        if tokens and tokens[-1].finish_reason:
            self._finish(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._emit(sequence, (sequence.matcher and sequence.matcher.failure) or Failure(message))
        if sequence.job.kind == "export":
            sequence.move_to(State.SENDING, sequence.allocation)  # a transfer may be reading its pages
        else:
            self.cancel(sequence.job.id)

    def _grow(self) -> None:
        """Give each decode row its slot, oldest first, preempting other sequences if pages run out."""
        for sequence in list(self._running):
            while sequence.has_pages and not sequence.allocation.grow(sequence.num_slots_needed):
                if self.tiering.reclaim():
                    continue
                victim = fairness.least_entitled(self._running)
                if victim.state in (State.RECEIVING, State.RESTORING):
                    self._recall(victim)  # this row sits out until its pages are ours
                    break
                self._preempt(victim)

    def _recall(self, sequence: Sequence) -> None:
        if sequence.state is State.RESTORING:
            self.tiering.recall(sequence)
        elif not sequence.recalled:
            self._emit(sequence, Recalled())
            sequence.recalled = True

    def _admit(self) -> list[Copy]:
        """A prompt's room is reserved at once, so none gets stuck half done."""
        copies: list[Copy] = []
        while sequence := self._waiting.next():
            demand = self.cache.match(sequence.demand(self._max_chunk))
            sibling = self._sibling_to_fork(sequence) if demand.num_cached < sequence.prefill_end else None
            if (own := self._start(sequence, demand, sibling)) is not None:
                copies += own
                continue
            num_lacking = len(sequence.token_ids) - demand.num_cached - self.cache.num_spare_tokens()
            victim = fairness.displaced_by(sequence, self._running, num_lacking, self.cache.page_size)
            # The pages of a copy that is still to be made must stay in place. Lent ones return soon.
            if copies or self.tiering.has_lent or not victim:
                break
            self._preempt(victim)
            self._waiting.promise(sequence)  # or the victim might take its room back
        return copies

    def _start(self, sequence: Sequence, demand: Demand, sibling: Allocation | None) -> list[Copy] | None:
        """The copies that it needs before its first forward, or None if there is no room for it."""
        end = sequence.prefill_end
        receives = demand.num_cached < end and sequence.expects_transfer
        is_filled = receives or bool(sibling)
        if not is_filled and (allocation := self.tiering.begin_restore(sequence, demand)):
            self._enter(sequence, State.RESTORING, allocation)
            return []
        if (allocation := self.cache.acquire(replace(demand, is_filled=is_filled))) is None:
            return None
        self._enter(sequence, State.RECEIVING if receives else State.RUNNING, allocation)
        sequence.advance_to(demand.num_cached, cached=True)
        sequence.num_seen, sequence.has_tried_tiers = demand.num_seen, False
        if receives:
            regions = tuple(part.expect(end) for part in allocation.parts)
            self._emit(sequence, Reserved(regions, demand.num_cached))
        elif sibling:
            sequence.advance_to(end)
            pairs = zip(allocation.parts, sibling.parts, strict=True)
            return list(filter(None, (ours.fork(theirs, end) for ours, theirs in pairs)))
        else:
            self._settle(sequence)
        return []

    def _enter(self, sequence: Sequence, state: State, allocation: Allocation) -> None:
        self._waiting.admit(sequence)
        bisect.insort(self._running, sequence, key=_seniority)
        sequence.move_to(state, allocation)

    def _sibling_to_fork(self, sequence: Sequence) -> Allocation | None:
        """Another choice that has the whole prompt. With a window or a state, it must not have gone past it.

        Resumed choices have parted already, and share only what the cache has. So does a preempted one.
        """
        if sequence.job.resumed or sequence.num_generated:
            return None
        end = sequence.prefill_end
        for other in self._jobs[sequence.job.id]:
            if other.num_computed == end or (other.num_computed > end and not self.cache.lookback):
                return other.allocation
        return None

    def _pick(self) -> list[Span]:
        runnable = [
            sequence
            for sequence in self._running
            if sequence.can_run and sequence.allocation.covers(sequence.num_slots_needed)
        ]
        spans = [Span(s, s.num_computed, 0, decodes=True) for s in runnable if not s.num_prefill_left]
        if queue := [sequence for sequence in runnable if sequence.num_prefill_left]:
            if next(self._prefill_forwards) % _ARRIVAL_ORDER_PERIOD:
                queue = fairness.in_prefill_order(queue)
            spans += cut_chunks(
                queue,
                contended=bool(spans),
                page_size=self.cache.page_size,
                max_tokens=self._max_chunk,
            )
        return spans

    def _make_room(self, spans: list[Span]) -> None:
        """Find slots for the drafts, and states to save. Drafts for which there is no room are dropped."""
        for span in spans:
            if span.drafts and not span.sequence.allocation.grow(span.end):
                span.drafts = []
        if self._recurrence:
            self._recurrence.assign(spans, self._running)

    def _settle(self, sequence: Sequence, states: dict[int, int] | None = None) -> None:
        """Trade pages and new states with the prefix cache, and announce how far the prompt has come.

        A job that asks for no tokens ends here, with its prompt.
        """
        allocation, num_computed, num_readable = (
            sequence.allocation,
            sequence.num_computed,
            sequence.num_readable,
        )
        allocation.commit(num_computed, num_readable)
        if self._recurrence and states:
            self._recurrence.keep(sequence, states)
        sequence.advance_to(
            self.cache.catch_up(allocation, sequence.hashes, num_computed, num_readable), cached=True
        )
        if sequence.prompt_done:
            return
        sequence.prompt_done = sequence.num_computed >= sequence.prefill_end
        if sequence.prompt_done:
            self.tiering.save(sequence)
        if sequence.job.kind == "export":
            self._export(sequence)
        elif sequence.prompt_done:
            for piece in self.routes.of_prompt(sequence) if self.routes else ():
                self._emit(sequence, piece)
            self._emit(
                sequence,
                PromptReport(
                    sequence.num_cached_tokens, tuple(sequence.chunks), cache_tier=sequence.cache_tier
                ),
            )
            job, policy = sequence.job, sequence.policy
            if not job.params.max_tokens:
                self._finish(sequence)
                return
            for choice in job.choices[1:]:
                self._enqueue(Sequence(job, sequence.arrival, choice, policy, self.cache.page_size))

    def _export(self, sequence: Sequence) -> None:
        last, allocation = sequence.prompt_done, sequence.allocation
        if last:
            sequence.move_to(State.SENDING, allocation)
        parts = zip(allocation.parts, sequence.num_exported, strict=True)
        sendable = (part.sendable(start, sequence.prefill_end, is_done=last) for part, start in parts)
        if (regions := tuple(region for region in sendable if len(region.places))) or last:
            chunks, num_cached = tuple(sequence.chunks), sequence.num_cached_tokens
            self._emit(sequence, Computed(regions, chunks, num_cached, last, sequence.cache_tier))
            sequence.chunks = []
        for region in regions:
            sequence.num_exported[region.group] = region.end

    def _enqueue(self, sequence: Sequence) -> None:
        self._jobs[sequence.job.id].append(sequence)
        self._waiting.add(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._num_preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence, State.PREEMPTED)
        self._waiting.add(sequence)
        self._waiting.stopped(sequence)

    def _finish(self, sequence: Sequence) -> None:
        if sequence.has_pages:
            self._release(sequence, State.FINISHED)
            self._waiting.stopped(sequence)
        else:
            self._waiting.remove(sequence)
            sequence.move_to(State.FINISHED, None)
        if sequence.matcher:
            sequence.matcher.close()
        choices = self._jobs[sequence.job.id]
        choices.remove(sequence)
        if not choices:
            del self._jobs[sequence.job.id]
            self.job_changes.note(sequence.job.id, stored=False)

    def _release(self, sequence: Sequence, state: State) -> None:
        self.tiering.release(sequence, has_ended=state is State.FINISHED)
        self._running.remove(sequence)
        sequence.move_to(state, None)

    def _emit(self, sequence: Sequence, event: Event) -> None:
        self._events.append((sequence.job.id, event))
