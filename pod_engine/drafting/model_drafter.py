"""What a draft model and an MTP layer share: a forward for each guess, for as long as the next one pays."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels.interface import Backend
from pod_engine.cache.states import NO_STATE, StateGroup
from pod_engine.execution.forward import Forward
from pod_engine.sampling import sampler
from pod_engine.scheduler.acceptance import Acceptance
from pod_engine.scheduler.draft_costs import MAX_DRAFT_ROWS, DraftCosts
from pod_engine.scheduler.drafters import Prefetch
from pod_engine.scheduler.plan import Span, SpanResult
from pod_engine.scheduler.sequence import Sequence

_LONGEST_NGRAM = 16
_GAIN_MEMORY = 0.95


@dataclass(frozen=True)
class DrafterParts:
    forward: Forward
    backend: Backend
    costs: DraftCosts
    prefetch: Prefetch
    vocab_size: int  # the target's
    states: StateGroup | None  # if the drafter's own layers have recurrent state


@dataclass(slots=True)
class Round:
    """One sequence's guesses in one step."""

    span: Span
    acceptance: Acceptance
    guesses: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # the drafter's own, of each guess
    num_drafts: int = 0  # the last guess may not be worth its row
    chance: float = 1.0  # that all drafts are right
    states: list[int] = field(default_factory=list)  # borrowed: one for each forward
    row: int = 0  # its last, in the latest forward

    @property
    def position(self) -> int:
        """Of the row that makes the next guess."""
        return self.span.start + len(self.guesses)


class ModelDrafter(ABC):
    """It writes its guesses' rows past the computed tokens, where nothing else reads them.

    After the target's forward, `follow` makes its cache right for the tokens that were accepted. So what the
    prefix cache or a transfer gets of it depends on the tokens alone.
    """

    source: str

    def __init__(self, parts: DrafterParts) -> None:
        self.forward = parts.forward
        self._parts = parts
        self._costs = parts.costs
        self._pod_acceptance = defaultdict[tuple[bool, bool], Acceptance](Acceptance)  # by the kind of draw
        self._rounds: dict[Sequence, Round] = {}  # of the running step
        # Recent steps' tokens and time, relative to steps without drafts. Their ratio is the present speedup,
        # and the higher that is, the more tokens the time of one more guess costs.
        self._tokens = self._time = 1.0

    def propose(self, spans: list[Span], num_rows: int) -> list[list[int]]:
        self._rounds = {span.sequence: Round(span, self._acceptance(span.sequence)) for span in spans}
        rounds = list(self._rounds.values())
        active = self._ready(self._promising(rounds[:MAX_DRAFT_ROWS], num_rows, 0))
        num_drafts, num_forwards, expected = 0, 0, 0.0
        for each in active:
            self._tell_lane(each)
        while active := [each for each in active if self._make_room(each)]:
            self._guess(active)
            num_forwards += 1
            for each in active:
                each.chance *= each.acceptance.chance(each.probabilities[-1]) if each.guesses[-1] >= 0 else 0
                if each.chance > self._row_bar(num_rows, num_drafts):
                    each.num_drafts = num_forwards
                    num_drafts += 1
                    expected += each.chance
                    self._tell_lane(each)
            active = [each for each in active if num_forwards == each.num_drafts < each.span.max_drafts]
            active = self._promising(active, num_rows, num_drafts)
        for each in rounds:
            self._end(each)
        cost = self._costs.step(num_rows + num_drafts, num_forwards) / self._costs.step(num_rows)
        self._tokens = _GAIN_MEMORY * self._tokens + 1 + expected / num_rows
        self._time = _GAIN_MEMORY * self._time + cost
        return [each.guesses[: each.num_drafts] for each in rounds]

    def may_propose(self, span: Span, token_id: int, num_rows: int) -> bool:
        acceptance = self._acceptance(span.sequence)
        if acceptance.usual_chance > self._row_bar(num_rows, 0) + self._forward_bar(num_rows) / num_rows:
            return True
        acceptance.fade()
        return False

    def replays(self, spans: list[Span]) -> list[Span]:
        """Spans that the target's forward must run after these."""
        return []

    def follow(self, spans: list[Span], results: list[SpanResult]) -> None:
        """After the target's forward, and before its plan advances."""
        for span, result in zip(spans, results, strict=True):
            if own := self._rounds.get(span.sequence):
                outcomes = zip(own.guesses, own.probabilities, result.tokens, strict=False)
                for guess, probability, (token_id, _) in outcomes:
                    if guess >= 0:
                        own.acceptance.record(probability, is_right=guess == token_id)
                    if guess != token_id:
                        break
        self._follow(spans, results)
        self._rounds = {}

    @abstractmethod
    def _follow(self, spans: list[Span], results: list[SpanResult]) -> None: ...

    @abstractmethod
    def _ready(self, rounds: list[Round]) -> list[Round]:
        """Those that can guess in this step."""

    @abstractmethod
    def _stage(self, rounds: list[Round]) -> list[Span]:
        """The rows of the next forward. Each round's last one makes its guess."""

    def _next_row(self, own: Round) -> Span:
        sequence = own.span.sequence
        span = rows_of(sequence, own.position, (own.guesses or sequence.token_ids)[-1:])
        if own.states:
            span.states[span.end] = own.states[-1]
            span.coming_state = own.states[-2] if own.guesses else NO_STATE
        return span

    def _store(self, spans: list[Span]) -> None:
        """A forward that only fills the drafter's cache."""
        if spans:
            started = time.perf_counter()
            self.forward.prepare(spans)
            self.forward.launch(stores_only=True)
            self.forward.finish()
            self._costs.record_drafter(time.perf_counter() - started, is_guess=False)

    def _guess(self, rounds: list[Round]) -> None:
        started, backend = time.perf_counter(), self._parts.backend
        spans, num_rows = self._stage(rounds), 0
        for each, span in zip(rounds, spans, strict=True):
            num_rows += span.end - span.start
            each.row = num_rows - 1
        self.forward.prepare(spans)
        hidden = self.forward.launch()[:num_rows]
        if num_rows > len(rounds):
            hidden = backend.pick_rows(hidden, [each.row for each in rounds])
        logits = _with_width(self.forward.logits(hidden), self._parts.vocab_size)
        collect = sampler.guess(backend, logits, [(each.span.sequence, each.guesses) for each in rounds])
        self.forward.finish()
        for each, (token_id, probability) in zip(rounds, collect(), strict=True):
            each.guesses.append(token_id)
            each.probabilities.append(probability)
        self._costs.record_drafter(time.perf_counter() - started, is_guess=num_rows <= 2 * len(rounds))

    def _promising(self, rounds: list[Round], num_rows: int, num_drafts: int) -> list[Round]:
        """Those whose next guess should be worth its row, if together they are worth a forward too."""
        bar = self._row_bar(num_rows, num_drafts)
        gains = [each.chance * each.acceptance.usual_chance - bar for each in rounds]
        if sum(gain for gain in gains if gain > 0) <= self._forward_bar(num_rows):
            return []
        return [each for each, gain in zip(rounds, gains, strict=True) if gain > 0]

    def _row_bar(self, num_rows: int, num_drafts: int) -> float:
        before = num_rows + num_drafts
        return self._in_tokens(num_rows, self._costs.step(before + 1) - self._costs.step(before))

    def _forward_bar(self, num_rows: int) -> float:
        return self._in_tokens(num_rows, self._costs.step(num_rows, 1) - self._costs.step(num_rows))

    def _in_tokens(self, num_rows: int, cost: float) -> float:
        return max(1, self._tokens / self._time) * self._costs.in_tokens(num_rows, cost)

    def _make_room(self, own: Round) -> bool:
        """For the row that makes a guess, and for the one that would verify it."""
        allocation, states = own.span.sequence.allocation, self._parts.states
        if not allocation.grow(own.position + 2):
            return False
        if allocation.lagging and not allocation.lagging.grow(own.position + 1):
            return False
        if states:
            if (state := states.alloc()) is None:
                return False
            own.states.append(state)
        return True

    def _end(self, own: Round) -> None:
        if not own.guesses:
            own.acceptance.fade()
        while self._parts.states and own.states:
            self._parts.states.drop(own.states.pop())

    def _tell_lane(self, own: Round) -> None:
        """Of the newest token alone, whose rows are then read while the drafter goes on."""
        self._parts.prefetch(own.span.sequence.token_ids[-_LONGEST_NGRAM:] + own.guesses, [])

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if sequence.acceptance is None:
            params = sequence.job.params
            kind = (params.temperature > 0, params.temperature > 0 and params.has_fresh_seed)
            sequence.acceptance = Acceptance(self._pod_acceptance[kind])
        return sequence.acceptance


def rows_of(sequence: Sequence, start: int, token_ids: list[int], *, as_chunk: bool = False) -> Span:
    """A few rows run as a decode row and its drafts do, which on a GPU is a graph."""
    if as_chunk:
        return Span(sequence, start, len(token_ids), decodes=False, token_ids=token_ids)
    return Span(sequence, start, 0, decodes=True, drafts=token_ids[1:], token_ids=token_ids)


def accepted_rows(span: Span, result: SpanResult) -> Span | None:
    """The rows of a target's span that now count as computed, with their states."""
    if result.failure or result.lacks_mask:
        return None
    token_ids = span.sequence.token_ids[span.start : span.drafts_start] + span.drafts
    token_ids = token_ids[: span.num_prefill + len(result.tokens)]
    own = rows_of(span.sequence, span.start, token_ids, as_chunk=bool(span.num_prefill))
    own.states = {length: state for length, state in span.states.items() if length <= own.end}
    own.coming_state = span.coming_state
    return own


def _with_width(logits: Tensor, width: int) -> Tensor:
    """Models with the same tokens may pad their vocabularies differently."""
    if logits.shape[1] == width:
        return logits
    return functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf).contiguous()
