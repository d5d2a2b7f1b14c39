"""Turns one choice's bytes into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back only an unfinished character, or what may be the start of a stop string.

    So each push costs the same however long the text is, and bytes that will never be valid UTF-8 come
    out at once, as U+FFFD.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """Return the text that is now certain."""
        text = self._held + self._decoder.decode(data, final=last)
        if may_stop:
            # A match must end in the new text. An earlier one was passed over for min_tokens.
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stop]
            if matches := [start for start in starts if start >= 0]:
                self.stopped = True
                return text[: min(matches)]
        end = len(text) if last else min((_open_start(text, stop) for stop in self._stop), default=len(text))
        self._held = text[end:]
        return text[:end]


def _open_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that could grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
