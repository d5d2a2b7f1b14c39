"""Decides how many draft tokens each decode row takes along, to be verified in the same forward."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay_kernels.lane import NgramDrafter
from pod_engine.scheduler.plan import Span
from pod_engine.scheduler.sequence import Drafter, Sequence

MAX_DRAFT_ROWS = 128  # in one forward


@dataclass
class DraftCounts:
    draft_windows_checked: int = 0
    draft_windows_matched: int = 0  # in at least their first token
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Drafting:
    """A draft is worth its row if its chance of acceptance is above what a row costs.

    `row_cost` is that cost as a share of a step with one row, which mostly waits for memory. In a batch the
    same time would have given every row a token, so the bar rises with the rows, until no draft clears it.
    """

    def __init__(
        self,
        max_tokens: int,
        row_cost: float,
        prefetch: Callable[[list[int], list[int]], None] | None = None,
        make_drafter: Callable[[tuple[int, ...]], Drafter] = NgramDrafter,
    ) -> None:
        self.counts = DraftCounts()
        self._max_tokens = max_tokens
        self._row_cost = row_cost
        self._prefetch = prefetch  # takes a sequence's tokens and its drafts
        self._make_drafter = make_drafter

    def propose(self, spans: list[Span]) -> None:
        if (min_chance := self._min_chance(spans)) is None:
            return
        rows_left = MAX_DRAFT_ROWS
        for span in (span for span in spans if not span.num_prefill):
            sequence = span.sequence
            limit = min(self._max_tokens, sequence.num_tokens_left - 1, rows_left)
            guesses = self._drafter(sequence).propose(limit, min_chance)
            if sequence.matcher:
                span.guesses, span.max_drafts = guesses, limit
            else:
                rows_left -= self._take(span, guesses)

    def adopt(self, spans: list[Span]) -> list[Span]:
        """Give rows the drafts that their grammars have answered with, and return those that got any."""
        rows_left, changed = MAX_DRAFT_ROWS - sum(len(span.drafts) for span in spans), []
        for span in spans:
            matcher = span.sequence.matcher
            if matcher and (drafts := matcher.drafts[: min(span.max_drafts, rows_left)]):
                rows_left -= self._take(span, drafts)
                changed.append(span)
        return changed

    def may_propose(self, spans: list[Span], token_ids: list[int]) -> bool:
        """Whether any span may have drafts in the step after the one that drew these tokens for them."""
        if (min_chance := self._min_chance(spans)) is None:
            return False
        for span, token_id in zip(spans, token_ids, strict=True):
            drafter = self._drafter(span.sequence)
            drafter.extend([token_id])
            if span.sequence.matcher or drafter.propose(1, min_chance):
                return True
        return False

    def record(self, num_drafted: int, num_accepted: int) -> None:
        self.counts.draft_windows_checked += num_drafted > 0
        self.counts.draft_windows_matched += num_accepted > 0
        self.counts.drafted_tokens += num_drafted
        self.counts.accepted_tokens += num_accepted

    def _take(self, span: Span, drafts: list[int]) -> int:
        span.drafts = drafts
        if self._prefetch and drafts:
            self._prefetch(span.sequence.token_ids, drafts)
        return len(drafts)

    def _min_chance(self, spans: list[Span]) -> float | None:
        """None if no draft can be worth its row."""
        min_chance = self._row_cost * sum(span.end - span.start for span in spans)
        return min_chance if self._max_tokens and min_chance < 1 else None

    def _drafter(self, sequence: Sequence) -> Drafter:
        if sequence.drafter is None:
            sequence.drafter = self._make_drafter(sequence.job.prompt)
        sequence.drafter.extend(sequence.token_ids[len(sequence.drafter) :])
        return sequence.drafter
