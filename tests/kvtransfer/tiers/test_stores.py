"""Both stores keep their budget and their order. The disk's also outlives what happens to its file."""

import contextlib
import os
import random
import resource
import shutil
import signal
import sqlite3
import stat
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_core.errors import SetupError
from kvrelay_core.tiers import MARK
from kvrelay_kernels.device import Device
from kvtransfer.tiers.blocks import Block
from kvtransfer.tiers.database import Database
from kvtransfer.tiers.disk import DiskStore
from kvtransfer.tiers.host import HostStore
from kvtransfer.tiers.store import TierError
from support.tiers import chain, read_only_disk

MIB = 1 << 20
SIZES = {0: 30_001, 1: 300, MARK: 0}


def block_of(key):
    return Block((key.page_hash * 1501)[: SIZES[key.group]], key.page_hash[::-1])


def on_disk(folder, mib=2, namespace="aa"):
    return DiskStore(Database(folder), mib * MIB, namespace * 16)


def save(store, token_ids):
    keys = chain(token_ids, num_groups=2)
    held = store.begin_save(keys)
    return all(store.put({key: block_of(key)}) for key in keys if key not in held)


def held_pages(store, token_ids):
    """It fails unless the blocks are right, and have no gap."""
    keys = [key for key in chain(token_ids, num_groups=2) if key.group != MARK]
    found = store.get(keys)
    assert found == {key: block_of(key) for key in keys[: len(found)]}
    return len(found) // 2


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["host", "disk"])
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 4), st.integers(1, 40)), max_size=10
    )
)
def test_a_store_keeps_its_budget_the_starts_of_prefixes_and_only_true_marks(kind, shapes):
    prompts, marks = [[stem] * length + [tail] * rest for stem, length, tail, rest in shapes], set()
    with tempfile.TemporaryDirectory() as folder:
        store = HostStore(MIB, Device()) if kind == "host" else on_disk(Path(folder))
        for prompt in prompts:
            is_whole = save(store, prompt)
            stored, evicted = store.survey()
            marks = marks - set(evicted) | set(stored)
            assert held_pages(store, prompt) >= (len(prompt) if is_whole else 20)
            assert (chain(prompt)[-1].page_hash in marks) == is_whole
            assert 0 < store.used_bytes <= store.budget_bytes >= folder_bytes(Path(folder))
        for prompt in prompts:
            marked = [key.page for key in chain(prompt) if key.page_hash in marks]
            assert max(marked, default=-1) < held_pages(store, prompt)


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_the_prefix_that_was_used_longest_ago_goes_first(tmp_path, kind):
    store = HostStore(MIB * 3 // 4, Device()) if kind == "host" else on_disk(tmp_path)
    for stem in (1, 2, 1, 3):
        assert save(store, [stem] * 9)
    assert [held_pages(store, [stem] * 9) == 9 for stem in (1, 2, 3)] == [True, False, True]


def test_pods_see_each_others_marks_and_two_models_share_a_budget_and_nothing_else(tmp_path):
    ours, twin, other = on_disk(tmp_path), on_disk(tmp_path), on_disk(tmp_path, namespace="bb")
    twin.survey()
    save(ours, [1] * 9)
    stored, _ = twin.survey()
    assert set(stored) == {key.page_hash for key in chain([1] * 9) if key.group == MARK}
    assert (held_pages(twin, [1] * 9), held_pages(other, [1] * 9), other.survey()) == (9, 0, ((), ()))
    save(other, [1] * 40)
    assert (held_pages(ours, [1] * 9), set(twin.survey()[1])) == (0, set(stored))
    assert folder_bytes(tmp_path) <= 2 * MIB


def test_the_folder_is_private_and_a_smaller_budget_shrinks_our_file_alone(tmp_path):
    store = on_disk(tmp_path, mib=16)
    for stem in range(8):
        save(store, [stem] * 20)
    (own,) = tmp_path.iterdir()
    strangers = [tmp_path / "notes.txt", own / "notes.txt"]
    for path in strangers:
        path.write_text("mine")
    own.chmod(0o2770)
    (smaller := on_disk(tmp_path)).survey()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (own, own / "blocks.sqlite")] == [0o700, 0o600]
    assert (held_pages(smaller, [7] * 20), held_pages(smaller, [0] * 20)) == (20, 0)
    assert folder_bytes(tmp_path) <= 2 * MIB
    assert [path.read_text() for path in strangers] == ["mine"] * 2


def test_format_1_opens(tmp_path):
    """The file as the first release wrote it, spelled out. A change to the schema must still read this."""
    (folder := tmp_path / f"kvrelay-cache-v1-{os.getuid()}").mkdir()
    block, mark = chain([5])
    with contextlib.closing(sqlite3.connect(folder / "blocks.sqlite")) as connection:
        connection.executescript(f"""
            PRAGMA page_size = 16384; PRAGMA auto_vacuum = 2; PRAGMA user_version = 1;
            CREATE TABLE entries (
                id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, used INTEGER, rank INTEGER
            );
            CREATE INDEX by_use ON entries (used, rank DESC);
            CREATE TABLE blocks (id INTEGER PRIMARY KEY, checksum BLOB, data BLOB);
            INSERT INTO entries VALUES (1, x'{"aa" * 16}00{block.page_hash.hex()}', 1, 0);
            INSERT INTO entries VALUES (2, x'{"aa" * 16}ff{block.page_hash.hex()}', 1, 255);
            INSERT INTO blocks VALUES (1, x'0102', x'030405');
        """)
    store = on_disk(tmp_path)
    assert store.survey() == ((mark.page_hash,), ())
    assert store.get([block]) == {block: Block(b"\3\4\5", b"\1\2")}


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_a_folder_that_cannot_be_ours_is_refused_by_name(tmp_path, obstacle):
    database = Database(tmp_path / "cache")
    if obstacle == "file":
        (tmp_path / "cache").touch()
    else:
        database.path.parent.parent.mkdir()
        database.path.parent.symlink_to(tmp_path)
    with pytest.raises(
        SetupError, match=r"cannot use .*/cache.* \(--disk-cache\): (File exists|it is a link)"
    ):
        database.check_folder()


@pytest.mark.parametrize("seed", range(40))
def test_after_any_damage_the_store_raises_only_its_own_error_and_soon_works(tmp_path, seed):
    chance, store = random.Random(seed), on_disk(tmp_path)
    save(store, [1] * 9)
    path = store._database.path
    with path.open("r+b") as file:
        if seed % 8 == 0:
            shutil.rmtree(tmp_path)
        elif seed % 8 == 1:
            file.truncate(chance.randrange(path.stat().st_size))
        for _ in range(seed % 8):  # the tables are in the first pages, and a page's cells at its two ends
            file.seek(max(32, 16384 * chance.randrange(9) + chance.randrange(-300, 30)))
            file.write(chance.randbytes(chance.choice([1, 4, 500])))
    store = store if seed % 2 else on_disk(tmp_path)
    for stem in range(1, 6):
        for work in (
            store.survey,
            lambda: store.get(chain([1] * 9, 2)),
            lambda s=stem: save(store, [s] * 20),
        ):
            with contextlib.suppress(TierError):
                work()
    assert save(store, [9] * 9)
    assert held_pages(store, [9] * 9) == 9


@pytest.mark.parametrize("at", [0, 16, 18, 19, 20, 28, 32, 36, 44, 52, 56, 60])
def test_a_file_with_a_damaged_header_soon_works(tmp_path, at):
    save(store := on_disk(tmp_path), [1] * 2)
    with store._database.path.open("r+b") as file:
        file.seek(at)
        file.write(b"\x07")
    store = on_disk(tmp_path)
    with contextlib.suppress(TierError):
        save(store, [2] * 2)
    assert save(store, [3] * 2)
    assert held_pages(store, [3] * 2) == 2


def test_a_read_only_disk_is_read_and_is_written_once_it_can_be(tmp_path):
    save(on_disk(tmp_path, mib=16), [1] * 80)
    store = on_disk(tmp_path)
    with read_only_disk():
        assert store.survey()[0]
        with pytest.raises(TierError, match="sqlite: attempt to write a readonly database"):
            save(store, [2] * 9)
        assert held_pages(store, [1] * 9) == 9
    store.survey()
    assert save(store, [2] * 9)
    assert (held_pages(store, [1] * 9), held_pages(store, [2] * 9)) == (9, 9)
    assert folder_bytes(tmp_path) <= 2 * MIB


def test_what_another_pods_lock_has_held_up_is_made_good(tmp_path, monkeypatch):
    monkeypatch.setattr("kvtransfer.tiers.database._LOCK_WAIT_S", 0)
    larger, store, mark = on_disk(tmp_path, mib=16), on_disk(tmp_path), chain([7] * 20)[-1]
    for stem in range(8):
        save(larger, [stem] * 20)
    with larger._database.writing():
        for work in (store.survey, lambda: store.discard([mark])):
            with pytest.raises(TierError, match="locked"):
                work()
    save(store, [7] * 20)
    assert mark.page_hash in store.survey()[0]
    assert folder_bytes(tmp_path) <= 2 * MIB


def test_on_a_disk_with_less_room_than_the_budget_new_prefixes_replace_old_ones(tmp_path, monkeypatch):
    def leave(room):
        usage = lambda _: SimpleNamespace(free=room - folder_bytes(tmp_path))  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", usage)

    store = on_disk(tmp_path, mib=64)
    leave(MIB)
    with pytest.raises(TierError, match="the disk is full"):
        save(store, [0] * 20)
    leave(65 * MIB)
    for stem in range(3):
        assert save(store, [stem] * 20)
    assert (held_pages(store, [0] * 20), held_pages(store, [2] * 20)) == (0, 20)
    assert folder_bytes(tmp_path) <= MIB


@contextlib.contextmanager
def writer(folder):
    """A process that saves without end, for as long as this lasts."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            store = on_disk(folder)
            for stem in range(10**6):
                save(store, [stem % 5] * 12)
                os.write(writing, b".")
        finally:
            os._exit(1)
    os.close(writing)
    try:
        assert os.read(reading, 1)
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reading)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_pod_that_is_killed_as_it_writes_harms_nothing(tmp_path):
    for number in range(12):
        with writer(tmp_path):
            time.sleep(number / 2000)  # not a wait: it moves the kill about
            assert folder_bytes(tmp_path) <= 2 * MIB
        store = on_disk(tmp_path)
        assert max(held_pages(store, [stem] * 12) for stem in range(5)) == 12
        with store._database.reading() as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        store._database._close()  # a connection must not cross a fork


def test_a_full_disk_loses_only_the_write(tmp_path):
    store, limits = on_disk(tmp_path, mib=64), resource.getrlimit(resource.RLIMIT_FSIZE)
    save(store, [1] * 9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))  # Python ignores the signal
    try:
        with pytest.raises(TierError, match=r"blocks.sqlite: (disk I/O error|database or disk is full)"):
            save(store, [2] * 99)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert held_pages(store, [1] * 9) == 9
    assert save(store, [2] * 99)
