"""Decides which drafter each decode row asks for tokens to verify in the same forward, and counts them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay_core.metrics import draft_total
from kvrelay_kernels.lane import NgramDrafter
from pod_engine.scheduler.draft_costs import MAX_DRAFT_ROWS, DraftCosts
from pod_engine.scheduler.drafters import Drafter, NgramSource, Prefetch
from pod_engine.scheduler.plan import Plan, Span
from pod_engine.scheduler.sequence import NgramIndex, Sequence

# N-grams take no forward, so a match that is this likely to go on wins even over a model that is never wrong.
_SURE_MATCH = 0.7


@dataclass
class DraftCounts:
    draft_windows_checked: int = 0
    draft_windows_matched: int = 0  # in at least their first token
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Drafting:
    """N-grams come first. A row without a match goes to `model`, which is a draft model or an MTP layer."""

    def __init__(
        self,
        max_tokens: int,
        row_cost: float,
        prefetch: Prefetch | None = None,
        make_drafter: Callable[[tuple[int, ...]], NgramIndex] = NgramDrafter,
    ) -> None:
        self.counts = DraftCounts()
        self.totals = Counter[str]()  # by source and position
        self.costs = DraftCosts(row_cost, drafts_are_on=max_tokens > 0)
        self.model: Drafter | None = None
        self._max_tokens = max_tokens
        self._prefetch = prefetch
        self._ngrams = NgramSource(self.costs, prefetch, make_drafter)

    def propose(self, spans: list[Span]) -> None:
        """As a step is planned: from n-grams."""
        if not self.costs.allow(num_rows := _count_rows(spans)):
            return
        spans = [span for span in spans if not span.num_prefill]
        for span in spans:
            span.max_drafts = min(self._max_tokens, span.sequence.num_tokens_left - 1)
        self._ask(self._ngrams, [span for span in spans if self._favours_ngrams(span.sequence)], num_rows, 0)

    def propose_by_model(self, plan: Plan) -> list[Span]:
        """Return the spans that got drafts. The copies of a plan are still to be made, so it gets none."""
        if not self.model or plan.copies:
            return []
        spans = [span for span in plan.spans if span.max_drafts and not span.source]
        # A grammar that was late has settled its row's drafts already.
        spans = [span for span in spans if not span.sequence.matcher or span.lacks_mask]
        if spans:
            self._ask(self.model, spans, _count_rows(plan.spans), sum(len(s.drafts) for s in plan.spans))
        return [span for span in spans if span.drafts]

    def adopt(self, spans: list[Span]) -> list[Span]:
        """Give rows the drafts that their grammars have answered with, and return those that got any."""
        rows_left, changed = MAX_DRAFT_ROWS - sum(len(span.drafts) for span in spans), []
        for span in spans:
            matcher = span.sequence.matcher
            if matcher and (drafts := matcher.drafts[: min(span.max_drafts, rows_left)]):
                if drafts != span.guesses[: len(drafts)]:
                    span.source = "grammar"
                    if self._prefetch:
                        self._prefetch(span.sequence.token_ids, drafts)
                span.drafts, rows_left = drafts, rows_left - len(drafts)
                changed.append(span)
        return changed

    def may_propose(self, spans: list[Span], token_ids: list[int]) -> bool:
        """Whether any span may have drafts in the step after the one that drew these tokens for them."""
        return self.costs.allow(num_rows := _count_rows(spans)) and any(
            drafter.may_propose(span, token_id, num_rows) or span.sequence.matcher
            for span, token_id in zip(spans, token_ids, strict=True)
            for drafter in filter(None, (self._ngrams, self.model))
        )

    def record(self, span: Span, num_accepted: int) -> None:
        self.counts.draft_windows_checked += 1
        self.counts.draft_windows_matched += num_accepted > 0
        self.counts.drafted_tokens += len(span.drafts)
        self.counts.accepted_tokens += num_accepted
        for position in range(1, len(span.drafts) + 1):
            self.totals[draft_total("draft_tokens", span.source, position)] += 1
            self.totals[draft_total("draft_accepted", span.source, position)] += position <= num_accepted

    def _favours_ngrams(self, sequence: Sequence) -> bool:
        """A match of two tokens is seldom as good as a model, unless the model has done badly."""
        if not self.model:
            return True
        rival = sequence.acceptance.usual_chance if sequence.acceptance else 0
        return self._ngrams.matches(sequence, min(rival, _SURE_MATCH) - 0.01)

    def _ask(self, drafter: Drafter, spans: list[Span], num_rows: int, num_drafts: int) -> None:
        """The step has `num_drafts` among its rows already."""
        for span, guesses in zip(spans, drafter.propose(spans, num_rows), strict=True):
            if guesses := guesses[: MAX_DRAFT_ROWS - num_drafts]:
                span.guesses, span.source = guesses, drafter.source
                if not span.sequence.matcher:
                    span.drafts, num_drafts = guesses, num_drafts + len(guesses)


def _count_rows(spans: list[Span]) -> int:
    return sum(span.end - span.start for span in spans)
