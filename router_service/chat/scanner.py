"""Lets a parser of streamed text be written as straight-line code, which yields when it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from router_service.chat.markers import Markers
from router_service.request.text_stream import certain_end, first_match

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]

_JSON_PUNCTUATION = re.compile(r'["\\{}\[\]]')


class Scanner:
    """Keeps no more text than the longest marker, and decides the same however the text was cut up."""

    def __init__(self, markers: Markers) -> None:
        self.unread = ""
        self.ended = False
        self._as_read = markers.as_read

    def feed(self, text: str, *, last: bool) -> None:
        self.unread += text
        self.ended = last

    def peek(self) -> Step[str]:
        """The next character, which stays unread. Empty at the end of the text."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def accept(self, *markers: str) -> Step[str | None]:
        """Read the marker that comes next, if one does. No marker may be the start of another."""
        wanted = {self._as_read(marker): marker for marker in markers}
        while True:
            for text, marker in wanted.items():
                if self.unread.startswith(text):
                    self._read(len(text))
                    return marker
            if self.ended or not any(text.startswith(self.unread) for text in wanted):
                return None
            yield

    def pass_on(self, emit: Callable[[str], object], *markers: str) -> Step[str | None]:
        """Emit the text up to the first marker, and read and return that. None if the text ends first."""
        wanted = {self._as_read(marker): marker for marker in markers}
        texts = list(wanted)
        while not (match := first_match(self.unread, texts)):
            emit(self._read(len(self.unread) if self.ended else certain_end(self.unread, texts)))
            if self.ended:
                return None
            yield
        start, text = match
        emit(self._read(start))
        self._read(len(text))
        return wanted[text]

    def collect(self, marker: str) -> Step[str | None]:
        """The text up to the marker, or None if it never comes."""
        if not marker:
            return ""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.pass_on(pieces.append, marker)) else None

    def collect_before(self, character: re.Pattern[str]) -> Step[str | None]:
        """The text up to such a character, which stays unread. None if it never comes."""
        pieces = []
        while not (match := character.search(self.unread)):
            pieces.append(self._read(len(self.unread)))
            if self.ended:
                return None
            yield
        return "".join(pieces) + self._read(match.start())

    def pass_json(self, emit: Callable[[str], object]) -> Step[None]:
        """Emit the JSON object, array or string that comes next, if one does."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            return
        depth, in_string = 0, False
        while (yield from self.peek()):
            match = _JSON_PUNCTUATION.search(self.unread)
            emit(self._read(match.end() if match else len(self.unread)))
            mark = match[0] if match else ""
            if mark == "\\":
                yield from self.peek()
                emit(self._read(1))
            elif mark == '"':
                in_string = not in_string
            elif mark and not in_string:
                depth += 1 if mark in "{[" else -1
            if not depth and not in_string:
                return

    def _read(self, length: int) -> str:
        text, self.unread = self.unread[:length], self.unread[length:]
        return text
