"""What runs in a grammar's own process: it follows each choice, and gives its drafts and masks."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.tokenizer import Tokenizer
from pod_engine.sampling.grammar import GrammarCompiler, GrammarMatcher


@dataclass(frozen=True)
class Constraint:
    """All that a mask depends on, but for the tokens so far."""

    grammar: str
    stop_token_ids: tuple[int, ...]
    min_tokens: int


class Masks(NamedTuple):
    bits: list[bytes]  # after no draft, after the first, and so on: a bit for each token that may come next
    error: str | None  # why a mask allows nothing


@dataclass
class _Choice:
    matcher: GrammarMatcher
    num_tokens: int = 0
    drafts: tuple[int, ...] = ()


class GrammarHost:
    """Choices are named by keys. A key that is new starts at the beginning of the grammar."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._constraint = Constraint("", (), 0)
        self._start: GrammarMatcher
        self._choices: dict[int, _Choice] = {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, vocab_size: int) -> "GrammarHost":
        return cls(GrammarCompiler(Tokenizer(checkpoint), vocab_size))

    def compile(self, constraint: Constraint) -> None:
        """A process often gets the same grammar as its last request had."""
        self._choices.clear()
        if constraint.grammar != self._constraint.grammar:
            self._start = self._compiler.compile(constraint.grammar)
        self._constraint = constraint

    def advance(self, key: int, token_ids: list[int], guesses: list[int], max_drafts: int) -> list[int]:
        """Return the drafts for what follows these tokens."""
        if key not in self._choices:
            self._choices[key] = _Choice(self._start.copy())
        choice = self._choices[key]
        for token_id in token_ids:
            choice.matcher.advance(token_id)
        choice.num_tokens += len(token_ids)
        choice.drafts = tuple(choice.matcher.improve_drafts(guesses)[:max_drafts] if max_drafts else ())
        return list(choice.drafts)

    def masks(self, key: int) -> Masks:
        choice, constraint, bits = self._choices[key], self._constraint, []
        for count in range(len(choice.drafts) + 1):
            may_stop = choice.num_tokens + count >= constraint.min_tokens
            drafts = list(choice.drafts[:count])
            bits.append(choice.matcher.mask(drafts, constraint.stop_token_ids, may_stop=may_stop))
        return Masks(bits, choice.matcher.error)

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self._choices.pop(key, None)
