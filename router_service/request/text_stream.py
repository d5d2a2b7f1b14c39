"""Turns one choice's bytes into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back only an unfinished character, or what may be the start of a stop string.

    So each push costs the same however long the text is, and bytes that will never be valid UTF-8 come
    out at once, as U+FFFD.
    """

    def __init__(self, stop: Sequence[str], *, includes_stop: bool = False) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self._stop = stop
        self._includes_stop = includes_stop
        self._unfinished = b""  # the first bytes of a character
        self._held = ""

    def push(self, data: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """Return the text that is now certain."""
        data = self._unfinished + data
        text, num_decoded = codecs.utf_8_decode(data, "replace", last)
        self._unfinished = data[num_decoded:]
        if not self._stop:
            return text
        text = self._held + text
        # A match must end in the new text. An earlier one was passed over for min_tokens.
        if may_stop and (match := first_match(text, self._stop, after=len(self._held))):
            start, self.matched = match
            return text[:start] + self.matched * self._includes_stop
        end = len(text) if last else certain_end(text, self._stop)
        self._held = text[end:]
        return text[:end]


def first_match(text: str, markers: Sequence[str], *, after: int = 0) -> tuple[int, str] | None:
    """The marker that ends first, and where it starts. Of two that end together, the longer wins.

    Choosing the one that starts first would make the result depend on how the text was cut into pieces.
    """
    starts = ((text.find(marker, max(0, after - len(marker) + 1)), marker) for marker in markers)
    matches = [(start + len(marker), start, marker) for start, marker in starts if start >= 0]
    return min(matches)[1:] if matches else None


def certain_end(text: str, markers: Sequence[str]) -> int:
    """How much of `text` can be no part of a marker, whatever follows."""
    return min((_open_start(text, marker) for marker in markers), default=len(text))


def _open_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that could grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
