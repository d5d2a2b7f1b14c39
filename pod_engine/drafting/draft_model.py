"""Drafts from a smaller model, which has cache groups of its own."""

from pod_engine.drafting.model_drafter import DrafterParts, ModelDrafter, Round, accepted_rows, rows_of
from pod_engine.scheduler.plan import Span, SpanResult

# A step spends at most so many rows on sequences that have fallen behind, which takes about a step's time.
_CATCH_UP_ROWS = 64
# To catch up pays only if an answer may yet have a token for every so many that are lacking.
_LAG_PER_TOKEN_LEFT = 16


class DraftModel(ModelDrafter):
    """One that keeps every token may lag (cache/lagging.py). Windows and states must follow every step."""

    source = "model"

    def __init__(self, parts: DrafterParts, own_vocab_size: int, max_chunk: int) -> None:
        super().__init__(parts)
        self._own_vocab_size = own_vocab_size
        self._catch_up_rows = min(_CATCH_UP_ROWS, max_chunk)
        self._max_chunk = max_chunk

    def _ready(self, rounds: list[Round]) -> list[Round]:
        """A short lag goes into the first guess's forward, so those rounds come last, as chunks must."""
        ready, behind, rows_left = list[Round](), list[Span](), self._catch_up_rows
        for each in sorted(rounds, key=_lag):
            lag, sequence = _lag(each), each.span.sequence
            if lag <= max(1, rows_left):
                ready.append(each)
                rows_left -= lag * (lag > 1)
            elif rows_left and lag <= _LAG_PER_TOKEN_LEFT * sequence.num_tokens_left:
                behind += self._catch_up(each.span, each.span.start - lag + rows_left)
                rows_left = 0
        self._store(self._within_vocabulary(behind))
        return ready

    def _stage(self, rounds: list[Round]) -> list[Span]:
        spans = []
        for each in rounds:
            sequence, lag = each.span.sequence, 0 if each.guesses else _lag(each)
            if lag:
                start = each.span.start - lag
                spans.append(rows_of(sequence, start, sequence.token_ids[start:], as_chunk=lag > 1))
                assert sequence.allocation.lagging
                sequence.allocation.lagging.num_written = each.span.start
            else:
                spans.append(self._next_row(each))
        return self._within_vocabulary(spans)

    def _follow(self, spans: list[Span], results: list[SpanResult]) -> None:
        """A pod that may soon draft also follows prompts, so that their answers start with drafts."""
        own_spans, follows_prompts, rows_left = list[Span](), self._costs.allow(len(spans)), self._max_chunk
        for span, result in zip(spans, results, strict=True):
            if not (lagging := span.sequence.allocation.lagging):
                own_spans += filter(None, [accepted_rows(span, result)])
            elif (own := self._rounds.get(span.sequence)) and own.guesses:
                lagging.num_written = span.start + _num_right_rows(own, result)
            elif span.num_prefill and follows_prompts and span.sequence.num_tokens_left > 1:
                count = min(rows_left, span.num_prefill + self._catch_up_rows)
                own_spans += self._catch_up(
                    span, min(span.start + span.num_prefill, lagging.num_written + count)
                )
                rows_left -= count
        own_spans.sort(key=lambda span: bool(span.num_prefill))
        self._store(self._within_vocabulary(own_spans))

    def _catch_up(self, span: Span, end: int) -> list[Span]:
        """The chunk that brings a lagging sequence so far, if there is room. It counts as written."""
        sequence, lagging = span.sequence, span.sequence.allocation.lagging
        assert lagging
        if (start := lagging.num_written) >= end or not lagging.grow(end):
            return []
        lagging.num_written = end
        return [rows_of(sequence, start, sequence.token_ids[start:end], as_chunk=True)]

    def _within_vocabulary(self, spans: list[Span]) -> list[Span]:
        """The target may have more ids, which only pad."""
        if (size := self._own_vocab_size) < self._parts.vocab_size:
            for span in spans:
                span.token_ids = [token_id * (token_id < size) for token_id in span.token_ids or ()]
        return spans


def _lag(own: Round) -> int:
    lagging = own.span.sequence.allocation.lagging
    return own.span.start - lagging.num_written if lagging else 0


def _num_right_rows(own: Round, result: SpanResult) -> int:
    """Of those that the round wrote: the decode row's, and one for each guess but the last."""
    count = min(1, len(result.tokens))
    while count < min(len(own.guesses), len(result.tokens)):
        if own.guesses[count - 1] != result.tokens[count - 1][0]:
            break
        count += 1
    return count
