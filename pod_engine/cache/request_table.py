"""The table of which slot holds each token of each running sequence."""

import numpy as np

from pod_engine.cache.allocator import Slots


class RequestTable:
    """One row per sequence. Writes wait on the host, and go to the device's table in one copy a step."""

    def __init__(self, num_rows: int, max_tokens: int, page_size: int) -> None:
        self.num_rows = num_rows
        self.page_size = page_size
        self.width = -(-max_tokens // page_size) * page_size
        self.hold_row = num_rows  # for padded batch rows: the hold page, tiled
        self._slots = np.zeros((num_rows + 1, self.width), np.int32)
        self._slots[self.hold_row] = np.arange(self.width) % page_size
        # The same by page, as of the last flush. A step reads whole rows of it, which lie close together.
        self.pages = np.zeros((num_rows + 1, self.width // page_size), np.int32)
        self._free_rows = list(reversed(range(num_rows)))
        self._pending: dict[int, list[tuple[int, Slots]]] = {}  # by row: (first position, slots)

    @property
    def num_free_rows(self) -> int:
        return len(self._free_rows)

    def take_row(self) -> int:
        return self._free_rows.pop()

    def return_row(self, row: int) -> None:
        self._pending.pop(row, None)
        self._free_rows.append(row)

    def write(self, row: int, start: int, slots: Slots) -> None:
        pending = self._pending.setdefault(row, [])
        # A scatter has no order on a device, so writes that overlap must agree.
        for other_start, other in pending:
            _overlay(other, other_start, slots, start)
        pending.append((start, slots.copy()))

    def read(self, row: int, start: int, end: int) -> Slots:
        slots = self._slots[row, start:end].copy()
        for pending_start, pending in self._pending.get(row, ()):
            _overlay(slots, start, pending, pending_start)
        return slots

    def flush(self) -> Slots:
        """Apply the pending writes of all rows at once, and return the [rows, width] table."""
        if self._pending:
            writes = [(row * self.width + at, new) for row, own in self._pending.items() for at, new in own]
            cells = np.concatenate([np.arange(first, first + len(new)) for first, new in writes])
            self._slots.ravel()[cells] = slots = np.concatenate([new for _, new in writes])
            size = self.page_size  # every write is whole pages
            self.pages.ravel()[cells[::size] // size] = slots[::size] // size
            self._pending.clear()
        return self._slots


def _overlay(target: Slots, target_start: int, source: Slots, source_start: int) -> None:
    """Copy the positions that the two ranges share."""
    start = max(target_start, source_start)
    end = min(target_start + len(target), source_start + len(source))
    if start < end:
        target[start - target_start : end - target_start] = source[start - source_start : end - source_start]
