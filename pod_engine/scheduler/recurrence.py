"""What a hybrid model adds to scheduling: its pages are of use only where its recurrent state was kept."""

from kvrelay_core.page_hash import PageHashes
from pod_engine.cache.group import TEMPLATE_TAIL
from pod_engine.cache.states import StateGroup
from pod_engine.scheduler.plan import Span
from pod_engine.scheduler.sequence import Sequence


class Recurrence:
    """A sequence holds the state after its last computed token, and needs one more to write the next into.

    It may hold cached pages past that state. It then computes those tokens again, and stores nothing for
    them. The pool has two states for each running sequence; snapshots and drafts get what is left.
    """

    def __init__(self, states: StateGroup) -> None:
        self._states = states
        self._page_size = states.page_size

    def assign(self, spans: list[Span], running: list[Sequence]) -> None:
        """Choose the rows after which the forward saves a state. A draft that can't have one is dropped."""
        for span in spans:
            span.states[span.drafts_start] = self._states.alloc_reserved()
        for span in spans:
            for length in self._worth_a_snapshot(span, running) - span.states.keys():
                if state := self._states.alloc():
                    span.states[length] = state
        for span in spans:
            for index in range(len(span.drafts)):
                if (state := self._states.alloc()) is None:
                    span.drafts = span.drafts[:index]
                    break
                span.states[span.drafts_start + index + 1] = state

    def assign_ahead(self, spans: list[Span], current: list[Span]) -> bool:
        """Each sequence needs a third state, which there may not be."""
        for span, before in zip(spans, current, strict=True):
            if (state := self._states.alloc()) is None:
                self.end_forward(spans)
                return False
            span.coming_state, span.states[span.end] = before.states[before.end], state
        return True

    def keep(self, sequence: Sequence, states: dict[int, int]) -> None:
        """Of states by their length, keep the sequence's latest, and those that end a cached page."""
        assert sequence.allocation.state
        sequence.allocation.state.switch(states[sequence.num_computed])
        for length, state in sorted(states.items()):
            if length % self._page_size or length > sequence.num_computed:
                continue
            page_hash = sequence.hashes[length // self._page_size - 1]
            if not self._states.snapshot(page_hash, state):
                continue
            # A long answer or prompt would flush everyone else's snapshots. Only its latest counts.
            if length > sequence.prefill_end:
                self._states.forget(sequence.answer_snapshot)
                sequence.answer_snapshot = page_hash
            elif sequence.num_computed - self._page_size < length < sequence.prefill_end - TEMPLATE_TAIL:
                self._states.demote(sequence.chunk_snapshot)
                sequence.chunk_snapshot = page_hash

    def end_forward(self, spans: list[Span]) -> None:
        for span in spans:
            for state in span.states.values():
                self._states.drop(state)

    def _worth_a_snapshot(self, span: Span, running: list[Sequence]) -> set[int]:
        """A chunk's last boundary, and where it parts from the cache, a next turn or a neighbour."""
        if not span.num_prefill:
            return set()
        size, sequence = self._page_size, span.sequence
        first, end = span.start // size, (span.start + span.num_prefill) // size
        num_shared = max(own.num_shared_tokens for own in sequence.allocation.pages)
        pages = {end, num_shared // size, (sequence.prefill_end - TEMPLATE_TAIL) // size}
        for other in running:
            if other.num_prefill_left and other is not sequence:
                pages.add(
                    _first_difference(
                        sequence.hashes, other.hashes, first, min(end, other.num_readable // size)
                    )
                )
        return {page * size for page in pages if first < page <= end}


def _first_difference(ours: PageHashes, theirs: PageHashes, first: int, end: int) -> int:
    return next((page for page in range(first, end) if ours[page] != theirs[page]), max(first, end))
