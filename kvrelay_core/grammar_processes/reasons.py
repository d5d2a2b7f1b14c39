"""Puts llguidance's errors in words for the client whose request made the grammar."""

import re

# These name the library's own limits, and advise settings that no request has.
_LIMITS = re.compile(
    r"lexer precomputation failed|too many (items|states|expressions)|current row has|fuel exhausted"
    r"|maximum relevance check fuel|too big \(limit|schema too large|DNF too large|stack level exceeded"
    r"|unable to determine if regex is empty",
    re.IGNORECASE,
)
_MAX_LENGTH = 300


def plain_reason(error: str) -> str:
    """The rest of the message quotes our grammar, which the client has never seen."""
    lines = (error.partition("): ")[2] if error.startswith("at ") else error).splitlines() or [error]
    reason = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    reason = reason.removeprefix("failed to compile JSON schema: ")
    if reason.startswith("NoExtension"):
        return "no text can match it from here"
    if reason.startswith("oneOf constraints"):
        return "the choices of a oneOf may overlap"
    if "Regex is empty" in reason:  # the library goes on to print its own form of the regex
        return "Unsatisfiable schema: no string meets a pattern and the keywords beside it"
    return "it is too large or too complex" if _LIMITS.search(reason) else reason[:_MAX_LENGTH]
