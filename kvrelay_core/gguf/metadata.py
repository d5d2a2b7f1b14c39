"""The values in a GGUF header, and a reader that trusts none of the header's counts.

The `gguf` package's own reader makes arrays for every token, which takes many seconds for a large vocabulary,
and it follows a damaged count until memory runs out.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kvrelay_core.errors import SetupError

# A vocabulary of 262,144 tokens makes a header of 16 MB, whose longest list has half a million entries.
MAX_HEADER_BYTES = 1 << 27
MAX_LIST_ENTRIES = 1 << 21

_MAX_NAME_BYTES = 1 << 10
# By their number in the file, the types of value that have a code in `struct`, and the other two.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")
_WORDS = {int: "whole number", float: "number", bool: "boolean", str: "string"}

T = TypeVar("T", int, float, bool, str)


class Reader:
    """Walks a header from its start, and keeps the bytes that it has passed."""

    def __init__(self, path: Path, file_size: int, chunks: Iterator[bytes]) -> None:
        self.path, self.file_size, self._chunks = path, file_size, chunks
        self.data, self.position = bytearray(), 0

    def refuse(self, problem: str) -> NoReturn:
        raise SetupError(f"{self.path} is damaged: {problem}")

    def take(self, size: int, subject: str) -> bytes:
        self._skip(size, subject)
        return bytes(self.data[self.position - size : self.position])

    def number(self, code: str, subject: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}"), subject))[0])

    def count(self, subject: str, least_bytes_each: int, limit: int) -> int:
        count = self.number("Q", subject)
        if self.position + count * least_bytes_each > self.file_size:
            self._refuse_as_short(f"{count} {subject}")
        if count > limit:
            self.refuse(f"it claims {count} {subject}, and the limit is {limit}")
        return count

    def name(self, subject: str) -> str:
        name = self.take(self.count(f"bytes of {subject}", 1, _MAX_NAME_BYTES), subject)
        if not name.decode(errors="replace").isprintable():  # messages quote it
            self.refuse(f"{subject} is {name[:64]!r}, which is not text")
        return name.decode(errors="replace")

    def metadata(self, num_keys: int) -> "Metadata":
        positions, num_entries = dict[str, int](), 0
        for _ in range(num_keys):
            if (key := self.name("a key")) in positions:
                self.refuse(f"it repeats the key {key}")
            positions[key] = self.position
            kind, count = self.number("I", key), 1
            if kind == _LIST:
                kind, count = self.number("I", key), self.count(f"entries of {key}", 1, MAX_LIST_ENTRIES)
            if kind in _CODES:
                self._skip(count * struct.calcsize(f"<{_CODES[kind]}"), key)
            elif kind != _STRING:
                self.refuse(
                    f"{key} is " + ("a list of lists" if kind == _LIST else f"of the unknown type {kind}")
                )
            elif (num_entries := num_entries + count) > 2 * MAX_LIST_ENTRIES:
                self.refuse(f"its lists have over {2 * MAX_LIST_ENTRIES} strings")
            else:
                self._skip_strings(count, key)
        return Metadata(self.path, self.data, positions)

    def _skip_strings(self, count: int, subject: str) -> None:
        """Most of the time goes here, so the loop makes no call of ours while the bytes are at hand."""
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._load(position + 8, subject)
            position += 8 + length_at(data, position)[0]
        self._skip(position - self.position, subject)

    def _skip(self, size: int, subject: str) -> None:
        self.position += size
        if self.position > len(self.data):
            self._load(self.position, subject)

    def _load(self, end: int, subject: str) -> None:
        if end > self.file_size:
            self._refuse_as_short(subject)
        if end > MAX_HEADER_BYTES:
            self.refuse(f"{subject} takes its header past {MAX_HEADER_BYTES >> 20} MiB")
        while len(self.data) < end:
            if not (more := next(self._chunks, b"")):
                self._refuse_as_short(subject)
            self.data += more

    def _refuse_as_short(self, subject: str) -> NoReturn:
        raise SetupError(
            f"{self.path} is truncated or damaged: its {self.file_size} bytes can't hold {subject}"
        )


class Metadata(Mapping[str, Any]):
    """A value is an int, a float, a bool, a str, or a list of one of those. Each look-up decodes it anew."""

    def __init__(self, path: Path, data: bytearray, positions: dict[str, int]) -> None:
        self.path, self._data, self._positions = path, data, positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __getitem__(self, key: str) -> Any:
        position = self._positions[key]
        (kind,) = struct.unpack_from("<I", self._data, position)
        if kind != _LIST:
            return self._decode(kind, 1, position + 4)[0]
        kind, count = struct.unpack_from("<IQ", self._data, position + 4)
        return self._decode(kind, count, position + 16)

    def one(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value of the given type. Without a default, the key must be there."""
        value = self.get(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self._refuse(key, f"a {_WORDS[kind]}")
        return value

    def many(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, default)
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            self._refuse(key, f"a list of {_WORDS[kind]}s")
        return values

    def length(self, key: str) -> int:
        """Of a list, without decoding it."""
        if key not in self or struct.unpack_from("<I", self._data, self._positions[key])[0] != _LIST:
            self._refuse(key, "a list")
        return int(_LENGTH.unpack_from(self._data, self._positions[key] + 8)[0])

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        raise SetupError(f"{self.path}: {key} " + (f"must be {wanted}" if key in self else "is missing"))

    def _decode(self, kind: int, count: int, position: int) -> list[Any]:
        if kind != _STRING:
            return list(struct.unpack_from(f"<{count}{_CODES[kind]}", self._data, position))
        data, strings, length_at = self._data, [], _LENGTH.unpack_from
        for _ in range(count):
            start = position + 8
            position = start + length_at(data, position)[0]
            strings.append(data[start:position].decode("utf-8", "replace"))
        return strings
