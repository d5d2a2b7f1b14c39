"""OUT: results in OpenAI's batch output format, which are also the record that a run resumes from.

A result's `id` is opaque to other readers, so it carries the format's version and the request's digest.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvrelay.batch.entries import Entry, Failure
from kvrelay_core.errors import SetupError

FORMAT = 1
_ID_PREFIX = "batch_req_kvrelay"
_ID = re.compile(rf"{_ID_PREFIX}(\d+)_(\w+)")
_OPENING = f'{{"id": "{_ID_PREFIX}'.encode()


@dataclass(frozen=True)
class Response:
    status_code: int
    request_id: str
    body: Any


class _Span(NamedTuple):
    start: int
    size: int


class Results:
    """Holds where each result lies in the file, and none of their text."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._spans: dict[str, _Span] = {}
        self._size = 0  # of the whole lines. A torn one may follow them

    def __contains__(self, digest: str) -> bool:
        return digest in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def find_answers(self, digests: Container[str]) -> None:
        """Index an earlier run's answers, but not its errors. It raises if the file is anything else."""
        self._file.seek(0)
        for line, text in enumerate(self._file, 1):
            if self._is_torn(text):
                return
            if text.strip():
                digest, result = self._parse(line, text)
                if result.get("error") is None:
                    if digest not in digests:
                        raise SetupError(
                            f"{self._path} is from another batch: line {line} answers a request, "
                            f"{result.get('custom_id')!r}, that IN lacks or has changed; "
                            "name another OUT, or delete that line"
                        )
                    self._spans[digest] = _Span(self._size, len(text))
            self._size += len(text)

    def drop_all_but_answers(self) -> None:
        """Errors go, because their requests are tried again."""
        if sum(span.size for span in self._spans.values()) < self._size:
            self._rewrite(list(self._spans))
        self._file.truncate(self._size)
        self._file.seek(max(0, self._size - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._rewrite(list(self._spans))

    def add(self, entry: Entry, response: Response | None, failure: Failure | None) -> None:
        result = {
            "id": f"{_ID_PREFIX}{FORMAT}_{entry.digest}",
            "custom_id": entry.custom_id,
            "response": response and vars(response),
            "error": failure and asdict(failure) | {"line": entry.line},
        }
        # In ASCII, a line is whole for any reader, whatever it takes for an encoding or a line break.
        text = f"{json.dumps(result)}\n".encode()
        self._file.seek(self._size)
        self._file.write(text)
        self._file.flush()
        self._spans[entry.digest] = _Span(self._size, len(text))
        self._size += len(text)

    def sort(self, digests: Iterable[str]) -> None:
        """Put the results in this order. Any that it doesn't name go last."""
        order = list(dict.fromkeys([*filter(self.__contains__, digests), *self._spans]))
        if order != list(self._spans):
            self._rewrite(order)

    def close(self) -> None:
        self._file.close()

    def _is_torn(self, text: bytes) -> bool:
        """Whether this is the start of a result, and its run ended while writing it."""
        is_ours = text.startswith(b"{") if self._size else _OPENING.startswith(text[: len(_OPENING)])
        return is_ours and not text.endswith(b"\n") and _as_object(text) is None

    def _parse(self, line: int, text: bytes) -> tuple[str, dict[str, Any]]:
        result = _as_object(text) or {}
        if not (match := _ID.fullmatch(str(result.get("id")))):
            raise SetupError(
                f"{self._path} exists, and its line {line} is not a result of kvrelay batch; name another OUT"
            )
        if match[1] != str(FORMAT):
            raise SetupError(
                f"{self._path} has results of format {match[1]}, and this kvrelay resumes format {FORMAT}"
            )
        return match[2], result

    def _rewrite(self, digests: list[str]) -> None:
        """The new file takes the old one's name only when it is whole, so a kill loses nothing."""
        path, spans = self._path.resolve(), {}
        descriptor, name = tempfile.mkstemp(prefix=".kvrelay-batch-", dir=path.parent)
        with contextlib.ExitStack() as undo:
            undo.callback(Path(name).unlink, missing_ok=True)
            file = undo.enter_context(os.fdopen(descriptor, "r+b"))
            fcntl.flock(file, fcntl.LOCK_EX)
            for digest in digests:
                start, size = self._spans[digest]
                self._file.seek(start)
                spans[digest] = _Span(file.tell(), file.write(self._file.read(size).rstrip() + b"\n"))
            file.flush()
            os.fsync(file)
            shutil.copymode(path, name)
            Path(name).replace(path)
            undo.pop_all()
        self._file.close()
        self._file, self._spans, self._size = file, spans, file.tell()


@contextlib.contextmanager
def open_results(path: Path, source: Path) -> Iterator[Results]:
    """Create the file if there is none, and keep other runs out of it."""
    try:
        if path.exists() and path.samefile(source):
            raise SetupError(f"IN and OUT are the same file, {path}")
        if path.exists() and not path.is_file():
            raise SetupError(f"OUT is read back to resume, so it must be a regular file, and {path} is not")
        with path.open("a+b") as file, contextlib.closing(Results(path, file)) as results:
            if not _lock(path, file):
                raise SetupError(f"another kvrelay batch is writing {path}")
            yield results
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _lock(path: Path, file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    # Another run may have replaced the file since it was opened, and let go of this one.
    return os.path.samestat(path.stat(), os.fstat(file.fileno()))


def _as_object(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return None
