"""Lets a parser of streamed text be written as straight-line code, which yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from router_service.request.text_stream import certain_end, first_match

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]


class Scanner:
    """Keeps no more text than the longest marker, and decides the same however the text was cut up."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def feed(self, text: str, *, last: bool) -> None:
        self.unread += text
        self.ended = last

    def accept(self, *markers: str) -> Step[str | None]:
        """Read the marker that comes next, if one does. None may be the start of another."""
        while True:
            for marker in markers:
                if self.unread.startswith(marker):
                    self.unread = self.unread[len(marker) :]
                    return marker
            if self.ended or not any(marker.startswith(self.unread) for marker in markers):
                return None
            yield

    def pass_on(self, emit: Callable[[str], None], *markers: str) -> Step[bool]:
        """Emit the text up to the first marker, and read that. Return False if the text ends first."""
        while not (match := first_match(self.unread, markers)):
            end = len(self.unread) if self.ended else certain_end(self.unread, markers)
            emit(self.unread[:end])
            self.unread = self.unread[end:]
            if self.ended:
                return False
            yield
        start, marker = match
        emit(self.unread[:start])
        self.unread = self.unread[start + len(marker) :]
        return True

    def collect(self, marker: str) -> Step[str | None]:
        """The text up to the marker, or None if it never comes."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.pass_on(pieces.append, marker)) else None
