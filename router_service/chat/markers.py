"""Markers are the strings that divide a reply, such as </think> and [TOOL_CALLS].

A tokenizer may spell one as text, or as a special token, which prints nothing. Formats write both kinds as
plain strings, and this module deals with the difference.
"""

import re
from collections.abc import Iterable, Mapping

from router_service.chat import lark

# A parser reads each special token as a lone surrogate. Decoded text has none, so it can't pass for one.
_FIRST_STAND_IN = 0xD800
_STAND_INS = re.compile("[\ud800-\udfff]")


class Markers:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has those markers that are special tokens."""
        self._ids = special_ids
        self._stand_ins = {name: chr(_FIRST_STAND_IN + index) for index, name in enumerate(special_ids)}
        self._stand_ins_by_id = {special_ids[name]: each for name, each in self._stand_ins.items()}
        self._special = re.compile(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})")

    def stand_in(self, token_id: int) -> str:
        """What a parser reads for a token that is a special marker. Empty for any other token."""
        return self._stand_ins_by_id.get(token_id, "")

    def as_read(self, text: str) -> str:
        """A format's text as a parser will meet it."""
        return self._special.sub(lambda match: self._stand_ins[match[0]], text)

    def literal(self, text: str) -> str:
        """A format's text in a grammar, where a special token goes by its id."""
        parts = filter(None, self._special.split(text))
        return " ".join(
            f"<[{self._ids[part]}]>" if part in self._ids else lark.literal(part) for part in parts
        )

    def one_of(self, texts: Iterable[str]) -> str:
        return f"({' | '.join(map(self.literal, texts))})"

    def without(self, texts: str, markers: Iterable[str], *, only_at_start: bool = False) -> str:
        """The lexeme `texts`, less those that hold a marker. No lexeme matches a special token anyway."""
        if not (spelled := [marker for marker in markers if not self._special.search(marker)]):
            return texts
        before = "" if only_at_start else lark.ANY_TEXT
        return f"({texts}) & ~({before} {lark.one_of(spelled)} {lark.ANY_TEXT})"

    def until(self, rule: str, texts: str, marker: str) -> list[str]:
        """Define `rule` as one of `texts` and then the marker, which can't come any earlier."""
        if special := self._special.search(marker):
            lexeme, lead, rest = f"{rule.upper()}_TEXT", marker[: special.start()], marker[special.start() :]
            texts = f"({texts}) {lark.literal(lead)}" if lead else texts
            return [f"{rule}: {lexeme} {self.literal(rest)}", f"{lexeme}: {texts}"]
        # The lexer takes the longest match and never backs up, so the marker must be in the same lexeme.
        # `lazy` ends that at once, and llguidance fails on a special token after a lexeme that is still open.
        texts = self.without(texts, [marker.rstrip()])
        return [f"{rule}[lazy]: ({texts}) {lark.literal(marker)}"]


NO_MARKERS = Markers({})


def printable(text: str) -> str:
    """Drop the special markers that a model wrote where they mean nothing."""
    return _STAND_INS.sub("", text)
