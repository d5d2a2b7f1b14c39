"""--transfer grpc: frames carry the bytes themselves, in a form that every pod can read."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from kvtransfer.messages import Frame, Push
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.cache.group import Region
from pod_engine.execution.stores import Spans
from pod_engine.ranks.cache_sharding import Run, runs_within

# A frame is copied on the asyncio loop at both ends. At this size that takes about a millisecond, so a
# transfer never holds up the tokens of a live stream.
_FRAME_BYTES = 1 << 20

_Pending = Callable[[], Frame]


class InlineTransport(Transport):
    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        self._runs = [[store.sharding.runs(rank) for rank in range(shards.count)] for store in self.stores]

    def frames(self, regions: Sequence[Region], lease: Hashable) -> Iterator[Frame]:
        """A GPU copies the next frame out while this one is being sent."""
        pending = itertools.chain(*map(self._start_frames, regions), [None])
        return (frame() for frame, _ in itertools.pairwise(pending) if frame)

    def measure(self, frame: Frame) -> int:
        if not self.stores[frame.group].in_pieces and len(frame.data) % self.place_bytes[frame.group]:
            raise TransferError(
                f"a frame of {len(frame.data)} bytes for position {frame.start} is not whole slots"
            )
        return len(frame.data)

    def store(self, frame: Frame, places: Slots, ask: Callable[[Push], None]) -> None:
        by_rank = self._runs_of(frame.group, frame.offset, len(frame.data) // len(places))
        arguments = [
            (frame.group, places, _spans(runs), _take(frame.data, len(places), runs)) for runs in by_rank
        ]
        self.shards.call_each("write", arguments)

    def write_in_steps(self, region: Region, data: bytes) -> Iterator[None]:
        """Write all the bytes of a region, a frame's worth for each item that is taken."""
        unwritten = memoryview(data)
        for frame, places, size in self._cut(region):
            own, unwritten = unwritten[: len(places) * size], unwritten[len(places) * size :]
            self.store(replace(frame, data=bytes(own)), places, lambda push: None)
            yield

    def _start_frames(self, region: Region) -> Iterator[_Pending]:
        return itertools.starmap(self._read, self._cut(region))

    def _cut(self, region: Region) -> Iterator[tuple[Frame, Slots, int]]:
        """A frame is several places, or a piece of one. Each comes with its places, and its bytes of each."""
        (group, start, places), size = region, self.place_bytes[region.group]
        count, piece = (
            (1, _FRAME_BYTES) if self.stores[group].in_pieces else (max(1, _FRAME_BYTES // size), size)
        )
        for at, offset in itertools.product(range(0, len(places), count), range(0, size, piece)):
            yield Frame(start + at, group, offset), places[at : at + count], min(piece, size - offset)

    def _read(self, frame: Frame, places: Slots, size: int) -> _Pending:
        """So many bytes of each place."""
        by_rank = self._runs_of(frame.group, frame.offset, size)
        arguments = [(frame.group, places, _spans(runs)) for runs in by_rank]
        if self.shards.count == 1:
            data = self.shards.own.read(*arguments[0])
            return lambda: replace(frame, data=data())
        parts = self.shards.call_each("read", arguments)
        return lambda: replace(frame, data=_join(parts, by_rank, len(places), size))

    def _runs_of(self, group: int, offset: int, size: int) -> list[list[Run]]:
        return [runs_within(runs, offset, offset + size) for runs in self._runs[group]]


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
