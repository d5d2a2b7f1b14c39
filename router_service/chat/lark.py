"""Writes the pieces of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from typing import Any

import llguidance

from kvrelay_core.errors import InvalidRequestError
from router_service.chat import schemas

ANY_TEXT = "/(?s:.*)/"

# With free whitespace, a model can write it for ever. One line also lets a parser end a value at a newline.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONAL_SPACES = {"item_separator": ", ?", "key_separator": ": ?"}  # separators are regexes
_MAX_REGEX_LENGTH = 8192  # the time and memory to compile one can grow with the square of its length
_LARGEST_BOUND = 2**53 - 1  # llguidance can't compile the ends of int64


def literal(text: str) -> str:
    return json.dumps(text)


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def regex(pattern: str) -> str:
    """A digit is 0 to 9, not one from any script."""
    _check_regex("regex", pattern)
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/"


def json_value(schema: dict[str, Any], *, strict: bool = True, compact: bool = False) -> str:
    """Unless `strict`, keywords that llguidance can't enforce are left out.

    If `compact`, the space after a comma or a colon is optional.
    """
    schema = schemas.rewrite(schema, _within_limits)
    options = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
    if compact:
        options |= _OPTIONAL_SPACES
    return f"%json {json.dumps(schema | {'x-guidance': options}, separators=(',', ':'), ensure_ascii=False)}"


class Checker:
    """The state of a process that checks grammars."""

    def check(self, parts: dict[str, str]) -> None:
        """May take minutes, and recurse deeply."""
        for field, grammar in parts.items():
            _check(field, grammar)


def _check(field: str, grammar: str) -> None:
    if error := llguidance.LLMatcher.validate_grammar(grammar):
        # The rest of the message quotes our grammar, which the user has never seen.
        lines = error.partition("): ")[2].splitlines() if error.startswith("at ") else error.splitlines()
        reason = next(
            (line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0]
        )
        reason = reason.removeprefix("failed to compile JSON schema: ")
        raise InvalidRequestError(f"{field} can't be enforced: {reason[:300]}")


def _within_limits(schema: schemas.Schema) -> schemas.Schema:
    """A narrower range of numbers still meets the schema."""
    if isinstance(pattern := schema.get("pattern"), str):
        _check_regex("a schema's pattern", pattern)
    for sign, keywords in ((-1, ("minimum", "exclusiveMinimum")), (1, ("maximum", "exclusiveMaximum"))):
        for keyword in keywords:
            if isinstance(schema.get(keyword), int | float) and sign * schema[keyword] > _LARGEST_BOUND:
                schema = schema | {keyword: sign * _LARGEST_BOUND}
    return schema


def _check_regex(field: str, pattern: str) -> None:
    if len(pattern) > _MAX_REGEX_LENGTH:
        raise InvalidRequestError(f"{field} has {len(pattern)} characters; the limit is {_MAX_REGEX_LENGTH}")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError(f"{field} ends in a lone backslash")
