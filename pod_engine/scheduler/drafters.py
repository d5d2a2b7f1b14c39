"""What a source of drafts does for the scheduler, and the source that needs no model."""

from collections.abc import Callable
from typing import Protocol

from pod_engine.scheduler.draft_costs import DraftCosts
from pod_engine.scheduler.plan import Span
from pod_engine.scheduler.sequence import NgramIndex, Sequence

Prefetch = Callable[[list[int], list[int]], None]  # takes a sequence's tokens and its drafts


class Drafter(Protocol):
    source: str  # its name in metrics

    def propose(self, spans: list[Span], num_rows: int) -> list[list[int]]:
        """Each span's next tokens: up to its `max_drafts`, as far as they pay in a step of so many rows."""

    def may_propose(self, span: Span, token_id: int, num_rows: int) -> bool:
        """Whether it may have drafts in the step after the one that drew this token."""


class NgramSource:
    """Guesses that the tokens which followed a sequence's last ones before will follow them again."""

    source = "ngram"

    def __init__(
        self,
        costs: DraftCosts,
        prefetch: Prefetch | None,
        make_index: Callable[[tuple[int, ...]], NgramIndex],
    ) -> None:
        self._costs = costs
        self._prefetch = prefetch
        self._make_index = make_index

    def propose(self, spans: list[Span], num_rows: int) -> list[list[int]]:
        guesses = [
            self._index(span.sequence).propose(span.max_drafts, self._min_chance(num_rows, span.max_drafts))
            for span in spans
        ]
        for span, own in zip(spans, guesses, strict=True):
            if self._prefetch and own:
                self._prefetch(span.sequence.token_ids, own)
        return guesses

    def may_propose(self, span: Span, token_id: int, num_rows: int) -> bool:
        index = self._index(span.sequence)
        index.extend([token_id])
        return bool(index.propose(1, self._min_chance(num_rows, 1)))

    def matches(self, sequence: Sequence, min_chance: float) -> bool:
        return bool(self._index(sequence).propose(1, min_chance))

    def _min_chance(self, num_rows: int, max_drafts: int) -> float:
        costs, count = self._costs, max(1, max_drafts)
        return costs.in_tokens(num_rows, (costs.step(num_rows + count) - costs.step(num_rows)) / count)

    def _index(self, sequence: Sequence) -> NgramIndex:
        if sequence.drafter is None:
            sequence.drafter = self._make_index(sequence.job.prompt)
        sequence.drafter.extend(sequence.token_ids[len(sequence.drafter) :])
        return sequence.drafter
