"""Log-probabilities in OpenAI's two forms, and in vLLM's form for a prompt."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay_core.api import TokenLogprobs
from kvrelay_core.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def for_chat(tokenizer: Tokenizer, entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token_id))
        return {"token": _name(tokenizer, token_id), "logprob": _finite(logprob), "bytes": data}

    return {
        "content": [
            describe(entry.token_id, entry.logprob)
            | {"top_logprobs": [describe(*top) for top in _top(entry)]}
            for entry in entries
        ],
        "refusal": None,
    }


def for_prompt(tokenizer: Tokenizer, entries: Sequence[TokenLogprobs], num_top: int) -> list[Any]:
    """The rank of a token outside the likeliest is not known."""

    def describe(entry: TokenLogprobs) -> dict[int, Any]:
        ranks = {token_id: rank for rank, token_id in enumerate(entry.top_token_ids, 1)}
        return {
            token_id: {
                "logprob": _finite(logprob),
                "rank": ranks.get(token_id),
                "decoded_token": _name(tokenizer, token_id),
            }
            for token_id, logprob in [(entry.token_id, entry.logprob), *_top(entry)[:num_top]]
        }

    return [None, *map(describe, entries)]


class CompletionLogprobs:
    """One choice's log-probabilities. It lasts across chunks, since offsets are into the whole text."""

    def __init__(self, tokenizer: Tokenizer, num_top: int) -> None:
        self._tokenizer = tokenizer
        self._num_top = num_top
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def echo(self, text: str, token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> None:
        """Add the prompt's tokens. The first has no log-probability, so `entries` starts at the second."""
        for token_id, entry in zip(token_ids, [None, *entries], strict=True):
            self._add(token_id, entry)
            name, data = self._rows[-1][0], self._tokenizer.token_bytes(token_id)
            if not data and text.startswith(name, self._offset):  # a special token that was typed out
                self._offset += len(name)
            elif self._rows[-1][3] == 0 and data[:1] == b" " and text[:1] != " ":
                self._offset -= 1  # the tokenizer added this leading space, and the text doesn't have it
        self._offset = len(text)
        self._decoder.reset()

    def add(self, entries: Sequence[TokenLogprobs]) -> None:
        for entry in entries:
            self._add(entry.token_id, entry)

    def take(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token_id: int, entry: TokenLogprobs | None) -> None:
        top = dict(self._alternatives(entry)) if entry else None
        logprob = _finite(entry.logprob) if entry else None
        self._rows.append((_name(self._tokenizer, token_id), logprob, top, self._offset))
        self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))

    def _alternatives(self, entry: TokenLogprobs) -> Iterator[tuple[str, float]]:
        for token_id, logprob in [*_top(entry)[: self._num_top], (entry.token_id, entry.logprob)]:
            yield _name(self._tokenizer, token_id), _finite(logprob)


def _top(entry: TokenLogprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))


def _name(tokenizer: Tokenizer, token_id: int) -> str:
    """A unique name for a token, because names are the keys of `top_logprobs`."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or tokenizer.token_name(token_id) or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
