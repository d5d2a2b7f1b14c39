"""--disk-cache: a store that outlives its pod, and that any number of pods and models share."""

import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kvrelay_core.tiers import MARK, Key
from kvtransfer.tiers.blocks import BATCH_BLOCKS, Block
from kvtransfer.tiers.database import PAGE_BYTES, Database
from kvtransfer.tiers.store import Store, TierError

# A transaction has at most BATCH_BLOCKS entries, and journals the few pages of the tables that each lies in.
_JOURNAL_BYTES = 16 << 20
_TABLE_PAGES = 8  # those of an empty file
_ENTRY_BYTES = 256  # in the tables and their indexes
_SPARE_BYTES = 4 * _JOURNAL_BYTES  # of the disk are left free: without a journal, not even an eviction works
_SHRINK_ROUNDS = 32  # in one survey, so that reads, other pods and a shutdown get their turn


class DiskStore(Store):
    def __init__(self, database: Database, budget_bytes: int, namespace: str) -> None:
        super().__init__(budget_bytes)
        self._database = database
        self._namespace = bytes.fromhex(namespace)
        self._mark_prefix = self._namespace + bytes([MARK])
        self._max_pages = (budget_bytes - min(_JOURNAL_BYTES, budget_bytes // 2)) // PAGE_BYTES
        self.capacity_bytes = (self._max_pages - 2 * _TABLE_PAGES) * PAGE_BYTES
        self._may_be_too_large = True
        self._save = 0
        self._surveyed = (0, 0)  # the opening, and its version of other pods' writes
        self._last_id = 0  # the marks up to this entry are known

    def begin_save(self, keys: Sequence[Key]) -> set[Key]:
        with self._database.reading() as connection:
            self._save = _one(connection, "SELECT coalesce(max(used), 0) + 1 FROM entries")
        held = set[Key]()
        for names, listed in self._lists(keys):
            with self._database.writing() as connection:
                found = connection.execute(f"SELECT name FROM entries WHERE name IN {listed}", [*names])
                if own := [names[name] for (name,) in found if name in names]:
                    connection.execute(
                        f"UPDATE entries SET used = ? WHERE name IN {listed}", [self._save, *names]
                    )
            held.update(own)
        # A mark counts as gone even if its deletion has failed.
        self._note_marks((key.page_hash for key in held if key.group == MARK), stored=True)
        return held

    def put(self, entries: Mapping[Key, Block]) -> bool:
        """Evictions are committed first: a page that is freed and reused in one transaction is journaled."""
        sizes = [len(block.data) for block in entries.values()]
        num_bytes = sum(size + size // 256 + min(size, PAGE_BYTES) + _ENTRY_BYTES for size in sizes)
        num_needed = _TABLE_PAGES + num_bytes // PAGE_BYTES
        if self._max_pages - num_needed < _TABLE_PAGES:
            return False
        while True:
            with self._database.writing() as connection:
                num_possible = self._pages_that_the_disk_allows(connection)
                if (limit := min(self._max_pages, num_possible) - num_needed) < _TABLE_PAGES:
                    raise TierError(f"{self._database.path}: the disk is full")
                if _used_pages(connection) <= limit:
                    connection.execute(f"PRAGMA max_page_count = {self._max_pages}")
                    self._insert(connection, entries)
                    break
                if not self._evict(connection, limit):
                    return False
        self._note_marks((key.page_hash for key in entries if key.group == MARK), stored=True)
        return True

    def get(self, keys: Sequence[Key]) -> dict[Key, Block]:
        query = "SELECT name, CAST(data AS BLOB), checksum FROM entries LEFT JOIN blocks USING (id)"
        with self._database.reading() as connection:
            return {
                names[name]: Block(data or b"", checksum)
                for names, listed in self._lists(keys)
                for name, data, checksum in connection.execute(f"{query} WHERE name IN {listed}", [*names])
                if name in names
            }

    def discard(self, keys: Sequence[Key]) -> None:
        self._note_marks((key.page_hash for key in keys if key.group == MARK), stored=False)
        for names, listed in self._lists(keys):
            with self._database.writing() as connection:
                query = f"SELECT id, name FROM entries WHERE name IN {listed}"
                for number, name in connection.execute(query, [*names]).fetchall():
                    self._delete(connection, number, name)

    def survey(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        with self._database.reading() as connection:
            now = self._database.num_openings, _one(connection, "PRAGMA data_version")
            self.used_bytes = _used_pages(connection) * PAGE_BYTES
            if now != self._surveyed:
                self._read_marks(connection, is_new_file=now[0] != self._surveyed[0])
            self._surveyed = now
        if self._may_be_too_large and self._database.is_writable:
            self._may_be_too_large = all(self._shrink() for _ in range(_SHRINK_ROUNDS))
        return super().survey()

    def _pages_that_the_disk_allows(self, connection: sqlite3.Connection) -> int:
        free_bytes = shutil.disk_usage(self._database.path.parent).free
        return _one(connection, "PRAGMA page_count") + max(0, free_bytes - _SPARE_BYTES) // PAGE_BYTES

    def _read_marks(self, connection: sqlite3.Connection, *, is_new_file: bool) -> None:
        """Other pods' evictions leave no trace, so all marks are read again once an eighth may be stale."""
        ours, bounds = "name BETWEEN ? AND ?", (self._mark_prefix, self._mark_prefix + b"\xff" * 32)
        last_id = _one(connection, "SELECT coalesce(max(id), 0) FROM entries")
        if not is_new_file:
            new = connection.execute(
                f"SELECT name FROM entries WHERE id > ? AND +{ours}", (self._last_id, *bounds)
            )
            self._note_marks(self._hashes_of_marks(name for (name,) in new), stored=True)
        num_marks = _one(connection, f"SELECT count(*) FROM entries WHERE {ours}", bounds)
        if is_new_file or 8 * len(self._marks) > 9 * num_marks:
            rows = connection.execute(f"SELECT name FROM entries WHERE {ours}", bounds)
            present = set(self._hashes_of_marks(name for (name,) in rows))
            self._note_marks(self._marks - present, stored=False)
            self._note_marks(present, stored=True)
        self._last_id = last_id

    def _shrink(self) -> bool:
        """By a little, if the file is from a run with a larger budget. Return whether it was too large."""
        with self._database.reading() as connection:
            if (num_pages := _one(connection, "PRAGMA page_count")) <= self._max_pages:
                return False
        with self._database.writing() as connection:
            has_evicted = self._evict(connection, self._max_pages)
        with self._database.reading() as connection:
            connection.executescript(f"PRAGMA incremental_vacuum({4 * BATCH_BLOCKS})")
            if _one(connection, "PRAGMA page_count") == num_pages and not has_evicted:
                raise sqlite3.DatabaseError("it can't be made to fit --disk-cache-mib")
        return True

    def _insert(self, connection: sqlite3.Connection, entries: Mapping[Key, Block]) -> None:
        """Another pod may have just written some of them."""
        for key, (data, checksum) in entries.items():
            row = self._name(key), self._save, key.page << 8 | key.group
            added = connection.execute(
                "INSERT OR IGNORE INTO entries (name, used, rank) VALUES (?, ?, ?)", row
            )
            if added.rowcount and key.group != MARK:
                connection.execute("INSERT INTO blocks VALUES (?, ?, ?)", (added.lastrowid, checksum, data))

    def _evict(self, connection: sqlite3.Connection, limit: int) -> bool:
        """Towards `limit` pages. Return whether any entry went."""
        query = f"SELECT id, name FROM entries WHERE used != ? ORDER BY used, rank DESC LIMIT {BATCH_BLOCKS}"
        has_evicted = False
        for number, name in connection.execute(query, [self._save]).fetchall():
            if _used_pages(connection) <= limit:
                break
            self._delete(connection, number, name)
            has_evicted = True
        return has_evicted

    def _delete(self, connection: sqlite3.Connection, number: int, name: bytes) -> None:
        if not connection.execute("DELETE FROM entries WHERE id = ?", [number]).rowcount:
            raise sqlite3.DatabaseError("an index names an entry that isn't there")
        connection.execute("DELETE FROM blocks WHERE id = ?", [number])
        self._note_marks(self._hashes_of_marks([name]), stored=False)

    def _name(self, key: Key) -> bytes:
        return self._namespace + bytes([key.group]) + key.page_hash

    def _hashes_of_marks(self, names: Iterable[object]) -> Iterator[bytes]:
        prefix = self._mark_prefix
        return (name[len(prefix) :] for name in names if isinstance(name, bytes) and name.startswith(prefix))

    def _lists(self, keys: Sequence[Key]) -> Iterator[tuple[dict[bytes, Key], str]]:
        """A transaction's worth at a time: the keys by name, and a query's placeholders for those names."""
        for at in range(0, len(keys), BATCH_BLOCKS):
            names = {self._name(key): key for key in keys[at : at + BATCH_BLOCKS]}
            yield names, f"({','.join('?' * len(names))})"


def _one(connection: sqlite3.Connection, query: str, parameters: Sequence[object] = ()) -> int:
    ((value,),) = connection.execute(query, parameters)
    return int(value)


def _used_pages(connection: sqlite3.Connection) -> int:
    return _one(connection, "PRAGMA page_count") - _one(connection, "PRAGMA freelist_count")
