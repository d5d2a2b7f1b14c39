"""How routed experts travel. A long prompt's are many megabytes, so no message carries more than a piece."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Well under the 4 MiB that a gRPC client takes by default, and copied in about a millisecond.
PIECE_BYTES = 1 << 20


def pieces(data: bytes) -> list[bytes]:
    """At least one."""
    return [data[at : at + PIECE_BYTES] for at in range(0, len(data) or 1, PIECE_BYTES)]


def in_messages(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group neighbours, and end a group once it has a piece's worth of bytes."""
    group, size = list[T](), 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= PIECE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
