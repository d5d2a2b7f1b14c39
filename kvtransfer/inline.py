"""--transfer grpc: frames carry the bytes themselves, in a form that every pod can read."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from kvtransfer import slices
from kvtransfer.messages import Frame, Push
from kvtransfer.shard import Shards, Spans
from kvtransfer.slices import Run
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.ranks.spread import Spread

# A frame is copied on the asyncio loop at both ends. At this size that takes about a millisecond, so a
# transfer never holds up the tokens of a live stream.
_FRAME_BYTES = 1 << 20

_Pending = Callable[[], Frame]


class InlineTransport(Transport):
    def __init__(self, shards: Shards, spread: Spread) -> None:
        super().__init__(shards, spread)
        self._slot_runs = [slices.slot_runs(spread, rank) for rank in range(shards.count)]
        self._state_runs = [slices.state_runs(spread, rank) for rank in range(shards.count)]

    def frames(self, start: int, slots: Slots, state: int, lease: Hashable) -> Iterator[Frame]:
        """A GPU copies the next frame out while this one is being sent."""
        step, end = max(1, _FRAME_BYTES // self.slot_bytes), start + len(slots)
        pending = itertools.chain(
            (self._read_pages(start + at, slots[at : at + step]) for at in range(0, len(slots), step)),
            (
                self._read_state(end, state, at)
                for at in range(0, self.state_bytes * bool(state), _FRAME_BYTES)
            ),
            [None],
        )
        return (frame() for frame, _ in itertools.pairwise(pending) if frame)

    def measure(self, frame: Frame) -> tuple[int, int]:
        if len(frame.kv) % self.slot_bytes:
            raise TransferError(
                f"a frame of {len(frame.kv)} bytes for position {frame.start} is not whole slots"
            )
        return len(frame.kv) // self.slot_bytes, len(frame.state)

    def store(self, frame: Frame, slots: Slots, state: int, offset: int, ask: Callable[[Push], None]) -> None:
        if frame.kv:
            parts = [_take(frame.kv, len(slots), runs) for runs in self._slot_runs]
            self._shards.call_each("write_pages", [(slots, part) for part in parts])
        else:
            by_rank = [slices.within(runs, offset, offset + len(frame.state)) for runs in self._state_runs]
            arguments = [(state, _spans(runs), _take(frame.state, 1, runs)) for runs in by_rank]
            self._shards.call_each("write_state", arguments)

    def _read_pages(self, start: int, slots: Slots) -> _Pending:
        if self._shards.count == 1:
            kv = self._shards.own.read_pages(slots)
            return lambda: Frame(start, kv())
        parts = self._shards.call("read_pages", slots)
        return lambda: Frame(start, _join(parts, self._slot_runs, len(slots), self.slot_bytes))

    def _read_state(self, position: int, state: int, offset: int) -> _Pending:
        size = min(_FRAME_BYTES, self.state_bytes - offset)
        by_rank = [slices.within(runs, offset, offset + size) for runs in self._state_runs]
        parts = self._shards.call_each("read_state", [(state, _spans(runs)) for runs in by_rank])
        return lambda: Frame(position, state=_join(parts, by_rank, 1, size))


def _spans(runs: list[Run]) -> Spans:
    return [(run.own, run.length) for run in runs]


def _take(whole: bytes, num_rows: int, runs: list[Run]) -> bytes:
    """One rank's runs of each row, end to end."""
    if num_rows * sum(run.length for run in runs) == len(whole):
        return whole
    rows = np.frombuffer(whole, np.uint8).reshape(num_rows, -1)
    return np.hstack([rows[:, :0], *(rows[:, run.whole : run.whole + run.length] for run in runs)]).tobytes()


def _join(parts: Sequence[bytes], by_rank: list[list[Run]], num_rows: int, width: int) -> bytes:
    """The inverse of `_take`, for all ranks."""
    rows = np.empty((num_rows, width), np.uint8)
    for part, runs in zip(parts, by_rank, strict=True):
        unread = np.frombuffer(part, np.uint8).reshape(num_rows, len(part) // num_rows)
        for run in runs:
            rows[:, run.whole : run.whole + run.length], unread = (
                unread[:, : run.length],
                unread[:, run.length :],
            )
    return rows.tobytes()
