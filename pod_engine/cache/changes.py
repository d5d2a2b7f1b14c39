"""What has entered and left a set since routers were last told of it."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Changes(Generic[T]):
    def __init__(self) -> None:
        self._stored: dict[T, bool] = {}  # or else removed

    def note(self, member: T, *, stored: bool) -> None:
        if self._stored.pop(member, None) is None:  # otherwise the two changes cancel out
            self._stored[member] = stored

    def take(self) -> tuple[tuple[T, ...], tuple[T, ...]]:
        """The members stored and removed since the last call. None is in both."""
        changes, self._stored = self._stored, {}
        return (
            tuple(member for member, stored in changes.items() if stored),
            tuple(member for member, stored in changes.items() if not stored),
        )
