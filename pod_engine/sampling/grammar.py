"""Follows a sequence through its grammar, and says which tokens may come next."""

from collections.abc import Collection

import llguidance

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.reasons import plain_reason
from kvrelay_core.tokenizer import Tokenizer

SUBJECT = "the schema, regex, choice or tools"  # a pod can't tell which of them a grammar came from


class GrammarMatcher:
    """Its state depends only on the tokens that it was given, so drafts and preemption change nothing."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"{SUBJECT} can't be enforced: {plain_reason(self._matcher.get_error())}"

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._vocab_size)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def improve_drafts(self, drafts: list[int]) -> list[int]:
        """Tokens that the grammar dictates are certain. Guesses are cut where it forbids one."""
        return self._matcher.compute_ff_tokens() or drafts[: self._matcher.validate_tokens(drafts)]

    def mask(self, drafts: list[int], stop_ids: Collection[int], *, may_stop: bool) -> bytes:
        """A bit for each token, lowest first: whether it may follow the drafts. None may, after an error."""
        matcher, size = self._matcher, self._vocab_size
        if drafts:
            matcher.consume_tokens(drafts)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ((1 << size) - 1)
        stops = _bit_set(stop_ids, size)
        allowed_stops = stops if matcher.is_accepting() and not matcher.is_error() else allowed & stops
        allowed &= ~stops
        if may_stop or not allowed:  # a grammar outranks min_tokens
            allowed |= allowed_stops
        if drafts:
            matcher.rollback(len(drafts))
        return allowed.to_bytes((size + 7) // 8, "little")


def _bit_set(token_ids: Collection[int], vocab_size: int) -> int:
    data = bytearray(vocab_size // 8 + 1)
    for token_id in token_ids:
        data[token_id // 8] |= 1 << token_id % 8
    return int.from_bytes(data, "little")


class GrammarCompiler:
    """Compiles grammars over one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size))
        self._vocabulary = llguidance.LLTokenizer(wrapper)

    def compile(self, grammar: str) -> GrammarMatcher:
        """May take minutes, and recurse deeply."""
        # An optional property or a tool takes a few items in a row, and the usual 2000 are too few.
        limits = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        inner = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        inner.compute_bitmask()  # the first is the slowest, and finds a grammar that nothing matches
        matcher = GrammarMatcher(inner, self._vocab_size)
        if matcher.error:
            raise InvalidRequestError(matcher.error)
        return matcher


class _Vocabulary:
    """Gives llguidance the bytes that the router prints for each token, so that the two agree on the text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        # Stop ids differ between requests, so llguidance gets an EOS of its own, just past the vocabulary.
        self.eos_token_id = vocab_size
        spellings = [*map(tokenizer.token_bytes, range(vocab_size)), b""]
        # To llguidance, a first byte of 0xff marks a token that is no text.
        self.tokens = [data or b"\xff<[%d]>" % token_id for token_id, data in enumerate(spellings)]
        self._byte_ids = {data[0]: token_id for token_id, data in enumerate(spellings) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar dictates, which must spell exactly that text."""
        for lead in ("", "\x02"):  # if the tokenizer puts a space before a text, the lead absorbs it
            token_ids = self._tokenizer.encode(lead + data.decode(), add_special_tokens=False)
            spellings = [self.tokens[min(token_id, self.eos_token_id)] for token_id in token_ids]
            start, length = len(token_ids), 0
            while start and length < len(data):
                start -= 1
                length += len(spellings[start])
            if b"".join(spellings[start:]) == data:
                return token_ids[start:]
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]
