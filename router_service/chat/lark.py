"""Writes the pieces of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import llguidance

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.reasons import plain_reason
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


def json_value(field: str, schema: dict[str, Any], *, compact: bool = False) -> str:
    """`field` is the request's. If `compact`, the space after a comma or a colon is optional."""
    schema = schemas.rewrite(schema, partial(_within_limits, field))
    options = _JSON_STYLE | _OPTIONAL_SPACES if compact else _JSON_STYLE
    return f"%json {json.dumps(schema | {'x-guidance': options}, separators=(',', ':'), ensure_ascii=False)}"


def fault(grammar: str) -> str | None:
    """Why a grammar doesn't compile. It may take minutes and recurse deeply, so it is for a child process."""
    error = llguidance.LLMatcher.validate_grammar(grammar)
    return plain_reason(error) if error else None


def _within_limits(field: str, schema: schemas.Schema) -> schemas.Schema:
    """A narrower range of numbers still meets the schema."""
    if isinstance(pattern := schema.get("pattern"), str):
        _check_regex(f"{field}: a pattern", pattern)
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
