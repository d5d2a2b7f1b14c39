"""Rewrites a schema's pattern without look-around and word boundaries, which llguidance's regexes lack."""

import re
from typing import NamedTuple

_TOKENS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_FROM_JAVASCRIPT = {"[^]": r"[\s\S]"}

# A regex has no "not". These are what pydantic's Decimal and zod's email rule out, each with its opposite.
_OPPOSITES = {
    r"^[-+.]*$": r"[^-+.]",
    r"\.": r"^(?:[^.][\s\S]*)?$",
    r".*\.\.": r"^(?:[^.\n]|\.[^.\n])*\.?(?:\n[\s\S]*)?$",
}


class Split(NamedTuple):
    rest: str  # the pattern less its assertions. It matches all that the pattern does
    conditions: list[str]  # patterns that stand for the look-aheads at its start
    is_exact: bool  # whether a text that matches all of these matches the pattern


def split_assertions(pattern: str) -> Split:
    pieces, conditions, is_exact = _pieces(pattern), list[str](), True
    start = 1
    while pieces[:1] == ["^"] and not _has_alternatives(pieces) and start < len(pieces):
        kind, body = pieces[start][:3], pieces[start][3:-1]
        if kind == "(?=":
            conditions.append(f"^(?:{body})" if "|" in body else f"^{body}")
        elif kind == "(?!" and body in _OPPOSITES:
            conditions.append(_OPPOSITES[body])
        else:
            break
        start += 1
    rest = []
    for piece in pieces[:1] + pieces[start:]:
        is_assertion = piece.startswith(_LOOK_AROUNDS) or piece in (r"\b", r"\B")
        is_exact &= not is_assertion
        rest.append("(?:)" if is_assertion else _FROM_JAVASCRIPT.get(piece, piece))
    return Split("".join(rest), conditions, is_exact)


def _pieces(pattern: str) -> list[str]:
    """Its tokens, with each whole look-around as one."""
    pieces, depth = list[str](), 0
    for token in _TOKENS.findall(pattern):
        if depth:
            pieces[-1] += token
        else:
            pieces.append(token)
        if depth or token in _LOOK_AROUNDS:
            depth += token.startswith("(") - (token == ")")
    return pieces


def _has_alternatives(pieces: list[str]) -> bool:
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return True
    return False
