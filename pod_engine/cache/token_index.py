"""One sequence's slots by position, in three modes that trade host memory for reads of the table."""

import numpy as np

from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.allocator import Slots, page_slots
from pod_engine.cache.request_table import RequestTable


class TokenIndex:
    """The `device` mode: the request table is the only copy."""

    def __init__(self, table: RequestTable, row: int) -> None:
        self.row = row
        self.num_slots = 0  # held, in whole pages
        self._table = table

    def write(self, start: int, slots: Slots) -> None:
        """Replace or append whole pages."""
        self._table.write(self.row, start, slots)
        self.num_slots = max(self.num_slots, start + len(slots))

    def read(self, start: int, end: int) -> Slots:
        return self._table.read(self.row, start, end)


class PerTokenIndex(TokenIndex):
    def __init__(self, table: RequestTable, row: int) -> None:
        super().__init__(table, row)
        self._slots: list[int] = []

    def write(self, start: int, slots: Slots) -> None:
        super().write(start, slots)
        self._slots[start : start + len(slots)] = slots.tolist()

    def read(self, start: int, end: int) -> Slots:
        return np.array(self._slots[start:end], np.int32)


class PerPageIndex(TokenIndex):
    def __init__(self, table: RequestTable, row: int) -> None:
        super().__init__(table, row)
        self._starts: list[int] = []

    def write(self, start: int, slots: Slots) -> None:
        super().write(start, slots)
        size = self._table.page_size
        self._starts[start // size : (start + len(slots)) // size] = slots[::size].tolist()

    def read(self, start: int, end: int) -> Slots:
        size = self._table.page_size
        slots = page_slots(self._starts[start // size : -(-end // size)], size)
        return slots[start % size :][: end - start]


TOKEN_INDEXES: dict[TokenIndexMode, type[TokenIndex]] = {
    "token": PerTokenIndex,
    "page": PerPageIndex,
    "device": TokenIndex,
}
