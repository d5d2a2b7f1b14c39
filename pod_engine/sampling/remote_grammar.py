"""The engine's end of a grammar's process: what each choice has asked it, and what it has answered."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.process import Call, GrammarProcess
from kvrelay_core.request import Failure
from pod_engine.sampling.grammar_host import GrammarHost, Masks


class RemoteMatcher:
    """One choice's place in its grammar. It only keeps records, so the scheduler may use it."""

    def __init__(self, grammar: "RemoteGrammar", key: int, token_ids: Iterable[int]) -> None:
        self.grammar = grammar
        self.key = key
        self.unsent_token_ids = list(token_ids)
        self.drafts: list[int] = []
        self.masks: Masks | None = None

    @property
    def is_answered(self) -> bool:
        return self.masks is not None or self.grammar.failure is not None

    @property
    def failure(self) -> Failure | None:
        """A grammar that allows no further token is the request's own fault."""
        if self.masks and self.masks.error:
            return Failure(self.masks.error, invalid=True)
        return self.grammar.failure

    def advance(self, token_id: int) -> None:
        self.unsent_token_ids.append(token_id)
        self.drafts, self.masks = [], None

    def allowed(self, num_drafts: int, vocab_size: int) -> NDArray[np.bool_]:
        """For each token, whether it may follow so many drafts. None may, without an answer."""
        bits = np.frombuffer(self.masks.bits[num_drafts], np.uint8) if self.masks else np.zeros(1, np.uint8)
        return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)

    def close(self) -> None:
        self.grammar.closed_keys.append(self.key)


class Question(NamedTuple):
    matcher: RemoteMatcher
    guesses: list[int]
    max_drafts: int


class RemoteGrammar:
    """For the engine's thread. The process has one round of questions at a time.

    If answers are late, `hand_over` is called. Another thread then has the process, until `take_back`.
    """

    def __init__(self, process: GrammarProcess, hand_over: Callable[[], None]) -> None:
        self.failure: Failure | None = None  # once the process has ended
        self.last_cost_s = 0.0  # the CPU time of the last round that it answered
        self.closed_keys: list[int] = []  # that the process has yet to hear of
        self._process = process
        self._hand_over = hand_over
        self._is_handed_over = False
        self._keys = itertools.count()
        self._asked: list[RemoteMatcher] = []
        self._num_calls = 0

    def new_matcher(self, token_ids: Iterable[int]) -> RemoteMatcher:
        return RemoteMatcher(self, next(self._keys), token_ids)

    def ask(self, questions: list[Question]) -> None:
        """The drafts come back first, so that the forward can start while the masks are computed."""
        questions = [question for question in questions if not question.matcher.is_answered]
        if self._asked or self._is_handed_over or not questions:
            return
        calls: list[Call] = []
        for matcher, guesses, max_drafts in questions:
            token_ids, matcher.unsent_token_ids = matcher.unsent_token_ids, []
            arguments: dict[str, Any] = {"token_ids": token_ids, "guesses": guesses, "max_drafts": max_drafts}
            calls.append(partial(GrammarHost.advance, key=matcher.key, **arguments))
            self._asked.append(matcher)
        if self.closed_keys:
            calls.append(partial(GrammarHost.forget, keys=self.closed_keys))
            self.closed_keys = []
        calls += (partial(GrammarHost.masks, key=matcher.key) for matcher in self._asked)
        self._num_calls = len(calls)
        self._process.send(*calls)

    def collect_drafts(self, deadline: float) -> None:
        if self._asked and not self._is_handed_over and self._process.wait(len(self._asked), deadline):
            for matcher, drafts in zip(self._asked, self._process.replies, strict=False):
                matcher.drafts = drafts

    def collect_masks(self, questions: list[Question], deadline: float) -> None:
        if self._is_handed_over:
            return
        self._collect_all(deadline)
        if not all(question.matcher.is_answered for question in questions):
            self._is_handed_over = True
            self._hand_over()

    def take_back(self) -> None:
        self._is_handed_over = False
        self._collect_all(0)

    def _collect_all(self, deadline: float) -> None:
        process, asked = self._process, self._asked
        if asked and process.wait(self._num_calls, deadline):
            all_drafts, all_masks = process.replies[: len(asked)], process.replies[-len(asked) :]
            for matcher, drafts, masks in zip(asked, all_drafts, all_masks, strict=True):
                matcher.drafts, matcher.masks = drafts, masks
            self._asked, self.last_cost_s = [], process.cost_s
        elif process.error:
            self.failure = Failure(str(process.error), invalid=isinstance(process.error, InvalidRequestError))
