"""Drafts from the target's MTP layer, whose row at a position takes the target's hidden row before it."""

from pod_engine.cache.manager import Allocation
from pod_engine.drafting.model_drafter import DrafterParts, ModelDrafter, Round, accepted_rows
from pod_engine.models.hidden_rows import HiddenMove
from pod_engine.scheduler.plan import Span, SpanResult


class Mtp(ModelDrafter):
    """A sequence needs the hidden row of its last computed token, which its pages don't have.

    A model with recurrent state keeps that row in each state, so hits and transfers bring it. Any other keeps
    one for each running sequence, and after a hit or a transfer computes that token again, as a *replay*.
    """

    source = "mtp"

    def __init__(self, parts: DrafterParts, *, keeps_in_states: bool) -> None:
        super().__init__(parts)
        self._keeps_in_states = keeps_in_states
        # By table row: whose hidden row is kept there, and after how many tokens.
        self._kept: dict[int, tuple[Allocation, int]] = {}
        self._replays: list[Span] = []  # of the running step

    def replays(self, spans: list[Span]) -> list[Span]:
        self._replays = [
            Span(span.sequence, span.start - 1, 1, decodes=False, is_replay=True)
            for span in spans
            if span.start and self._place_before(span) is None
        ]
        return self._replays

    def _ready(self, rounds: list[Round]) -> list[Round]:
        return [each for each in rounds if self._place_before(each.span) is not None]

    def _stage(self, rounds: list[Round]) -> list[Span]:
        """After the first guess, the layer takes its own hidden row in place of the target's."""
        move = HiddenMove([each.row for each in rounds])
        for row, each in enumerate(rounds):
            if not each.guesses and (place := self._place_before(each.span)) is not None:
                move.restored.append((row, place))
        self.forward.move_hidden(move)
        return [self._next_row(each) for each in rounds]

    def _follow(self, spans: list[Span], results: list[SpanResult]) -> None:
        """Compute the accepted rows again, from the target's hidden rows."""
        num_rows = sum(span.end - span.start for span in spans)
        replayed = {span.sequence: row for row, span in enumerate(self._replays, num_rows)}
        move, own_spans, first, self._replays = HiddenMove([]), [], 0, []
        for span, result in zip(spans, results, strict=True):
            if own := accepted_rows(span, result):
                own_spans.append(own)
                if not span.start:
                    move.blank.append(len(move.sources))
                elif (place := self._place_before(span)) is not None:
                    move.restored.append((len(move.sources), place))
                move.sources += [
                    replayed.get(span.sequence, 0),
                    *range(first, first + own.end - own.start - 1),
                ]
                move.kept += [(first + end - 1 - own.start, place) for end, place in self._keep(own).items()]
            first += span.end - span.start
        if own_spans:
            self.forward.move_hidden(move)
            self._store(own_spans)

    def _place_before(self, span: Span) -> int | None:
        """Where the hidden row before the span's first is kept, if it is."""
        allocation = span.sequence.allocation
        if not span.start:
            return None
        if self._keeps_in_states:
            return span.first_state
        return allocation.row if self._kept.get(allocation.row) == (allocation, span.start) else None

    def _keep(self, span: Span) -> dict[int, int]:
        """The places for the hidden rows that are needed later, by the length that each ends."""
        if self._keeps_in_states:
            return span.states
        allocation = span.sequence.allocation
        self._kept[allocation.row] = (allocation, span.end)
        return {span.end: allocation.row}
