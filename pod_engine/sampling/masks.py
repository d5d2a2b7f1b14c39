"""Gets a step's drafts and masks from its grammars' processes, and decides how long to wait for them."""

import time
from collections import defaultdict
from collections.abc import Iterator

from pod_engine.sampling.remote_grammar import Question, RemoteGrammar
from pod_engine.scheduler.plan import Span

# An ordinary answer takes well under a millisecond, and a late one costs its own request a step.
_PATIENCE_S = 0.01
_PATIENCE_PER_ROW_S = 0.001

Questions = dict[RemoteGrammar, list[Question]]


def fetch_drafts(spans: list[Span]) -> bool:
    """Before the forward, which then overlaps the work on the masks. Return whether any may have drafts."""
    questions = _ask(spans)
    if not any(question.max_drafts for own in questions.values() for question in own):
        return False
    for grammar, deadline in _deadlines(questions):
        grammar.collect_drafts(deadline)
    return True


def fetch_masks(spans: list[Span]) -> None:
    """Before sampling. A row that is left without an answer is woken when its grammar is taken back."""
    if questions := _ask(spans):
        for grammar, deadline in _deadlines(questions):
            grammar.collect_masks(questions[grammar], deadline)


def _ask(spans: list[Span]) -> Questions:
    questions: Questions = defaultdict(list)
    for span in spans:
        if (matcher := span.sequence.matcher) and span.decodes:
            questions[matcher.grammar].append(Question(matcher, span.guesses, span.max_drafts))
    for grammar, own in questions.items():
        grammar.ask(own)
    return questions


def _deadlines(questions: Questions) -> Iterator[tuple[RemoteGrammar, float]]:
    """All share one wait, but a grammar that last needed longer than its share gets none."""
    deadline = time.monotonic() + _patience_s(sum(map(len, questions.values())))
    for grammar, own in questions.items():
        yield grammar, deadline if grammar.last_cost_s <= _patience_s(len(own)) else 0


def _patience_s(num_rows: int) -> float:
    return _PATIENCE_S + _PATIENCE_PER_ROW_S * num_rows
