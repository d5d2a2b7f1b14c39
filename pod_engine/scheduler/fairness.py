"""Who goes next and who gives way: lower priorities first, and within one, equal shares for each request.

A request may be a list of prompts, each with several choices. All of its sequences are one *batch*.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from pod_engine.scheduler.sequence import Sequence, State

# The sequence that has waited longest goes next once so many of a lower `priority` have passed it.
MAX_PASSES = 32

_seniority = attrgetter("seniority")
_place = attrgetter("priority", "turn")


@dataclass(eq=False)
class _Batch:
    priority: int
    turn: int  # drawn anew after each admission that leaves some waiting, so that batches alternate
    waiting: list[Sequence] = field(default_factory=list)  # in order of seniority
    num_running: int = 0


class WaitingQueue:
    """No call walks the waiting sequences, so a step costs no more behind a burst."""

    def __init__(self) -> None:
        self.num_sequences = 0
        self.num_prefill_tokens = 0  # that this pod will have to compute for them
        self._batches: dict[str, _Batch] = {}  # those with a sequence that waits or runs
        self._line: list[_Batch] = []  # those with one that waits, by priority and then by turn
        self._turns = itertools.count()
        self._promised: Sequence | None = None

    def next(self) -> Sequence | None:
        """From the first priority's batch with the fewest running. Equal ones take turns."""
        if not self._line:
            return None
        best = self._line[0]
        if self._promised and self._promised.priority <= best.priority:
            return self._promised
        for batch in self._line:
            if not best.num_running or batch.priority != best.priority:
                break
            best = batch if batch.num_running < best.num_running else best
        return best.waiting[0]

    def promise(self, sequence: Sequence) -> None:
        """Keep it next, unless one of an earlier priority comes."""
        self._promised = sequence

    def add(self, sequence: Sequence) -> None:
        """It is new, or has been preempted and has not yet been given to `stopped`."""
        if (batch := self._batches.get(sequence.batch_id)) is None:
            batch = self._batches[sequence.batch_id] = _Batch(sequence.job.params.priority, next(self._turns))
        if not batch.waiting:
            bisect.insort(self._line, batch, key=_place)
        bisect.insort(batch.waiting, sequence, key=_seniority)
        self._count(sequence, 1)

    def admit(self, sequence: Sequence) -> None:
        batch = self._batches[sequence.batch_id]
        batch.num_running += 1
        self.remove(sequence)
        if batch.waiting:
            self._leave_line(batch)
            batch.turn = next(self._turns)
            bisect.insort(self._line, batch, key=_place)
        if self._line and self._line[-1].priority > batch.priority:
            self._pass_over(batch.priority)

    def remove(self, sequence: Sequence) -> None:
        batch = self._batches[sequence.batch_id]
        del batch.waiting[bisect.bisect_left(batch.waiting, sequence.seniority, key=_seniority)]
        self._count(sequence, -1)
        if sequence is self._promised:
            self._promised = None
        if not batch.waiting:
            self._leave_line(batch)
            self._forget_if_done(sequence.batch_id)

    def stopped(self, sequence: Sequence) -> None:
        """An admitted sequence has ended, or has been preempted."""
        self._batches[sequence.batch_id].num_running -= 1
        self._forget_if_done(sequence.batch_id)

    def _pass_over(self, priority: int) -> None:
        first_behind = bisect.bisect_right(self._line, (priority, math.inf), key=_place)
        oldest = min(self._line[first_behind:], key=attrgetter("turn")).waiting[0]
        oldest.num_passes += 1
        if oldest.num_passes >= MAX_PASSES:
            oldest.priority = -math.inf  # from now on, or the next arrival would displace it
            self.promise(oldest)

    def _count(self, sequence: Sequence, sign: int) -> None:
        self.num_sequences += sign
        self.num_prefill_tokens += sign * sequence.num_own_prefill

    def _leave_line(self, batch: _Batch) -> None:
        del self._line[bisect.bisect_left(self._line, _place(batch), key=_place)]

    def _forget_if_done(self, batch_id: str) -> None:
        if not self._batches[batch_id].waiting and not self._batches[batch_id].num_running:
            del self._batches[batch_id]


def least_entitled(running: list[Sequence]) -> Sequence:
    """Who pauses when pages run out: of the last priority, the youngest of the largest batch."""
    sizes = Counter(sequence.batch_id for sequence in running)
    return max(
        (sequence for sequence in running if sequence.job.kind != "export"),
        key=lambda sequence: (sequence.priority, sizes[sequence.batch_id], sequence.seniority),
    )


def displaced_by(
    newcomer: Sequence, running: list[Sequence], num_lacking: float, page_size: int
) -> Sequence | None:
    """Who pauses first so that `newcomer` can start. Nobody does, unless enough would to free `num_lacking`.

    A less urgent sequence gives way, and so does one whose batch would still hold more tokens than the
    newcomer's. A sequence that has been preempted can't claim a share so, or two could swap for ever.
    """
    num_choices, held = Counter[str](), Counter[str]()

    def own_tokens(sequence: Sequence) -> int:
        """A prompt is shared by its choices, and goes with the last of them."""
        return len(sequence.token_ids) - len(sequence.job.prompt) * (num_choices[sequence.job.id] > 1)

    for sequence in running:
        num_choices[sequence.job.id] += 1
        held[sequence.batch_id] += own_tokens(sequence)
    claim = held[newcomer.batch_id] + len(newcomer.token_ids)

    def gives_way(other: Sequence) -> bool:
        if newcomer.priority == -math.inf:  # it has been passed too often
            return other.priority >= newcomer.job.params.priority
        if other.priority != newcomer.priority:
            return other.priority > newcomer.priority
        return newcomer.state is State.WAITING and held[other.batch_id] - own_tokens(other) > claim

    candidates = [each for each in running if each.state is State.RUNNING and each.job.kind != "export"]
    candidates.sort(key=lambda each: (each.priority, held[each.batch_id], each.seniority), reverse=True)
    first = None
    for victim in filter(gives_way, candidates):
        first, num_freed = first or victim, own_tokens(victim)
        if (num_lacking := num_lacking - num_freed - page_size) <= 0:  # its last page is seldom full
            return first
        held[victim.batch_id] -= num_freed
        num_choices[victim.job.id] -= 1
    return None


def in_prefill_order(queue: list[Sequence]) -> list[Sequence]:
    """By priority, and then short prompts first, but a batch's second only after every other's first."""
    places = defaultdict[str, Iterator[int]](itertools.count)
    by_length = sorted(queue, key=attrgetter("num_prefill_left"))
    return sorted(by_length, key=lambda sequence: (sequence.priority, next(places[sequence.batch_id])))
