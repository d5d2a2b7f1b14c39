"""The disk cache's file: one SQLite database in a private folder, opened again if it breaks or vanishes."""

import contextlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvrelay_core.errors import SetupError
from kvtransfer.tiers.store import TierError

FORMAT = 1
PAGE_BYTES = 16384
_LOCK_WAIT_S = 0.5  # for another pod's transaction, which takes milliseconds unless that pod is frozen

# `name` is a namespace, a group and a page's hash. Blocks have a table of their own, so a use rewrites none.
_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, used INTEGER, rank INTEGER
);
CREATE INDEX IF NOT EXISTS by_use ON entries (used, rank DESC);
CREATE TABLE IF NOT EXISTS blocks (id INTEGER PRIMARY KEY, checksum BLOB, data BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# A write-ahead log would write every block twice, and maps a file whose damage would kill the pod. Without
# syncs, a killed pod still leaves the file whole. A power cut may not, and the checksums are there for that.
_SETTINGS = "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;"
# Any other error means that the file is damaged.
_PASSING_ERRORS = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
}


class _File(NamedTuple):
    inode: int
    is_writable: bool  # a connection that was opened on a read-only disk stays read-only


class Database:
    def __init__(self, folder: Path) -> None:
        """Nothing else in `folder` is touched. Each user and each format has a folder of its own in it."""
        self.path = folder / f"kvrelay-cache-v{FORMAT}-{os.getuid()}" / "blocks.sqlite"
        self.num_openings = 0
        self._connection: sqlite3.Connection | None = None
        self._opened: _File | None = None

    @property
    def is_writable(self) -> bool:
        """When it was last opened."""
        return bool(self._opened and self._opened.is_writable)

    def check_folder(self) -> None:
        """At the start, for what a user has got wrong. A disk that is full or read-only may get better."""
        try:
            self._make_folder()
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise SetupError(f"cannot use {error.filename} (--disk-cache): {error.strerror}") from None
        except OSError:
            pass  # its first use warns of it

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection and not self._is_in_place():
                self._close()
            yield self._connection or self._open()
        except (OSError, sqlite3.Error, ValueError, OverflowError, MemoryError) as error:
            if self._may_pass(error):
                raise TierError(f"{self.path}: {error}") from None
            self._close()
            if self._is_in_place():  # or another pod has replaced it already
                with contextlib.suppress(OSError):
                    self.path.unlink()
            raise TierError(f"{self.path} is damaged, and starts again empty: {error}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.reading() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _open(self) -> sqlite3.Connection:
        self._make_folder()
        if not self.path.exists():
            self.path.touch(0o600)
        self._opened = self._file()
        connection = sqlite3.connect(self.path, _LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT):
                raise sqlite3.DatabaseError(f"it names format {version}")
            connection.executescript(_SETTINGS + ("" if version else _SCHEMA))
            on_error.pop_all()
        self._connection = connection
        self.num_openings += 1
        return connection

    def _make_folder(self) -> None:
        own = self.path.parent
        own.parent.mkdir(0o700, parents=True, exist_ok=True)
        own.mkdir(0o700, exist_ok=True)
        if (found := own.lstat()).st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(0, "it is a link, or another user's", str(own))
        if found.st_mode & 0o077:  # Kubernetes opens a volume's folders to the pod's group at each mount
            own.chmod(0o700)

    def _may_pass(self, error: Exception) -> bool:
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_READONLY and self.is_writable:
            return False  # a damaged header makes SQLite refuse all writes
        return isinstance(error, OSError) or code & 0xFF in _PASSING_ERRORS

    def _file(self) -> _File:
        return _File(self.path.stat().st_ino, os.access(self.path, os.W_OK))

    def _is_in_place(self) -> bool:
        with contextlib.suppress(OSError):
            return self._file() == self._opened
        return False

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
