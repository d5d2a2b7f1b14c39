"""Times the lane on a 4 GiB table of Qwen3.8-Flash-Next's rows, against the same lookup in NumPy."""

import argparse
import contextlib
import mmap
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.lane import Lane, RowFormat, Shard, Table

_HEADS, _ROW_BYTES, _HEAD_ROWS, _VOCAB_SIZE, _EOS = 16, 160, 1_677_722, 248320, 248044
_MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
_WINDOW = 5  # a decode row and four drafts
_RESULT_BYTES = _WINDOW * _HEADS * _ROW_BYTES

Window = NDArray[np.int32]  # two tokens of context, then the round's


class NumpyTable:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        memory.madvise(mmap.MADV_RANDOM)
        self._rows = np.frombuffer(memory, np.uint8).reshape(-1, _ROW_BYTES)
        self._offsets = np.arange(_HEADS) * _HEAD_ROWS
        self._sizes = _HEAD_ROWS - np.arange(_HEADS)

    def look_up(self, window: Window) -> NDArray[np.uint8]:
        """A cold row is read when it is touched, one after another."""
        tokens = window.astype(np.int64)
        pairs = tokens[2:] * _MULTIPLIERS[0] ^ tokens[1:-1] * _MULTIPLIERS[1]
        triples = pairs ^ np.where(tokens[1:-1] == _EOS, _EOS, tokens[:-2]) * _MULTIPLIERS[2]
        mixed = np.stack([pairs, triples], axis=1).repeat(_HEADS // 2, axis=1)
        return self._rows.take(mixed % self._sizes + self._offsets, axis=0)


class NativeTable:
    def __init__(self, path: Path, spin_s: float) -> None:
        shards = [Shard(path, head * _HEAD_ROWS * _ROW_BYTES, _HEAD_ROWS) for head in range(_HEADS)]
        sizes, offsets = [_HEAD_ROWS - h for h in range(_HEADS)], [_HEAD_ROWS * h for h in range(_HEADS)]
        self.lane = Lane(
            [Table(RowFormat.FP8, _ROW_BYTES, shards, _MULTIPLIERS, sizes, offsets)],
            eos=_EOS,
            vocab_size=_VOCAB_SIZE,
            max_tokens=_WINDOW,
            max_sequences=1,
            max_decode_tokens=_WINDOW,
            cache_bytes=256 << 20,
            spin_s=spin_s,
        )
        self._starts, self._result = np.array([0, _WINDOW], np.int32), self.lane.result(0, 0)

    def look_up(self, window: Window) -> NDArray[np.uint8]:
        """Valid until the next call, whose wait releases it."""
        self.lane.submit(window[2:], self._starts, window[:2])
        self.lane.wait(0)
        return self._result


def run(args: argparse.Namespace) -> None:
    random = np.random.default_rng()

    def windows(count: int) -> list[Window]:
        return list(random.integers(0, _VOCAB_SIZE, (count, 2 + _WINDOW), np.int32))

    args.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        path = _write_table(Path(folder) / "table", random)
        print(
            f"Lane, {path.stat().st_size / 2**30:.1f} GiB of FP8 rows; medians, for {_WINDOW} tokens a round"
        )
        _cold(path, windows)
        _under_mtp(path, windows)
        _warm(path, windows(1000), args.rounds)


def _cold(path: Path, windows: Callable[[int], list[Window]]) -> None:
    plain, native, leads_s = NumpyTable(path), NativeTable(path, spin_s=0), (0.0002, 0.001, 0.005)
    samples: list[list[float]] = [[] for _ in range(2 + len(leads_s))]
    for _ in range(100):
        samples[0].append(_seconds(plain.look_up, windows(1)))
        samples[1].append(_seconds(native.look_up, windows(1)))
        for lead_s, own in zip(leads_s, samples[2:], strict=True):
            window = windows(1)
            native.lane.prefetch(window[0].tolist())
            time.sleep(lead_s)
            own.append(_seconds(native.look_up, window))
    one_by_one, at_once, *prefetched = (1e3 * statistics.median(own) for own in samples)
    print(
        f"  cold: {at_once:.2f} ms; one by one {one_by_one:.2f} ms, {one_by_one / at_once:.1f}x (target 4x)"
    )
    for lead_s, left in zip(leads_s, prefetched, strict=True):
        print(f"  cold, prefetched {1e3 * lead_s:g} ms ahead: {left:.2f} ms, {1 - left / at_once:.0%} saved")
    counters = native.lane.counters()
    print(f"  {counters['cold_pages']} pages read on demand, {counters['prefetched_pages']} asked for ahead")


def _under_mtp(path: Path, windows: Callable[[int], list[Window]]) -> None:
    """A wait stands in for each forward of the MTP layer. The round is timed from its last draft on."""
    native = NativeTable(path, spin_s=0)

    def left_s(forward_s: float, *, early: bool) -> float:
        (window,) = windows(1)
        for token in range(_WINDOW - 1):
            if early:
                native.lane.prefetch(window[token : token + 3].tolist())
            time.sleep(forward_s)
        started = time.perf_counter()
        native.lane.prefetch(window[-3 if early else 0 :].tolist())
        native.look_up(window)
        return time.perf_counter() - started

    for forward_s in (0.0002, 0.001):
        samples = [[left_s(forward_s, early=early) for early in (False, True)] for _ in range(100)]
        late, early = (1e3 * statistics.median(column) for column in zip(*samples, strict=True))
        print(
            f"  cold, a draft every {1e3 * forward_s:g} ms: {late:.2f} ms if all are sent at the end, "
            f"{early:.2f} ms if each is at once, {1 - early / late:.0%} hidden"
        )


def _warm(path: Path, windows: list[Window], rounds: int) -> None:
    spinning, sleeping = NativeTable(path, spin_s=200e-6), NativeTable(path, spin_s=0)
    with _owner_process(path) as ask_owner:
        contenders = [ask_owner, spinning.look_up, sleeping.look_up]
        for window in windows:
            assert len({look_up(window).tobytes() for look_up in contenders}) == 1
        samples = [[_seconds(look_up, windows) for look_up in contenders] for _ in range(4 * rounds)]
    owner, spun, woken = (1e6 * statistics.median(column) for column in zip(*samples, strict=True))
    print(f"  warm: {spun:.1f} us; a NumPy owner process {owner:.1f} us, {owner / spun:.1f}x (target 10x)")
    print(f"  warm, with no core to spin on: {woken:.1f} us, {owner / woken:.1f}x")
    started = time.process_time()
    time.sleep(2)
    print(f"  idle: {(time.process_time() - started) / 2:.3%} of a core (target under 1%)")


def _seconds(look_up: Callable[[Window], object], windows: list[Window]) -> float:
    started = time.perf_counter()
    for window in windows:
        look_up(window)
    return (time.perf_counter() - started) / len(windows)


def _write_table(path: Path, random: np.random.Generator) -> Path:
    """It is on the disk afterwards, and not in the page cache."""
    with path.open("wb") as file:
        for _ in range(_HEADS):
            file.write(random.integers(0, 0x7F, _HEAD_ROWS * _ROW_BYTES, np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


@contextlib.contextmanager
def _owner_process(path: Path) -> Iterator[Callable[[Window], NDArray[np.uint8]]]:
    """Raw bytes both ways on a Unix socket, with nothing pickled."""
    ours, theirs = socket.socketpair()
    process = multiprocessing.get_context("spawn").Process(target=_own_table, args=(path, theirs))
    process.start()
    result = np.empty(_RESULT_BYTES, np.uint8)

    def ask(window: Window) -> NDArray[np.uint8]:
        ours.sendall(window.data)
        ours.recv_into(result.data, _RESULT_BYTES, socket.MSG_WAITALL)
        return result

    with ours, theirs:
        yield ask
    process.join()


def _own_table(path: Path, connection: socket.socket) -> None:
    table = NumpyTable(path)
    while request := connection.recv(4 * (2 + _WINDOW), socket.MSG_WAITALL):
        connection.sendall(table.look_up(np.frombuffer(request, np.int32)).data)
