"""Hands out KV slots in whole pages."""

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int32]


class Allocator:
    """Speaks in tokens, and keeps page starts inside. A refused call changes nothing.

    Page 0 is the hold page and is never handed out, so the pool has one page more than `num_pages`.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        # A stack: the memory of a page that was never used stays untouched.
        self._free_starts = list(range(num_pages * page_size, 0, -page_size))
        self._in_use = np.zeros(num_pages + 1, np.bool_)

    @property
    def num_free_tokens(self) -> int:
        return len(self._free_starts) * self.page_size

    def alloc(self, num_tokens: int) -> Slots:
        if num_tokens < 0 or num_tokens % self.page_size:
            raise ValueError(f"{num_tokens} tokens are not whole pages of {self.page_size}")
        if num_tokens > self.num_free_tokens:
            raise ValueError(f"{num_tokens} tokens were asked for, and {self.num_free_tokens} are free")
        starts = np.array([self._free_starts.pop() for _ in range(num_tokens // self.page_size)], np.int32)
        starts.sort()  # neighbours then cross a transfer in one piece
        self._in_use[starts // self.page_size] = True
        return page_slots(starts, self.page_size)

    def free(self, slots: Slots) -> None:
        starts = slots[:: self.page_size]
        pages = starts // self.page_size
        if not np.array_equal(slots, page_slots(pages * self.page_size, self.page_size)):
            raise ValueError("the slots are not whole pages")
        if not ((pages > 0) & (pages <= self.num_pages)).all():
            raise ValueError("a slot is outside the pool")
        if not self._in_use[pages].all() or len(set(pages.tolist())) < len(pages):
            raise ValueError("a page would be freed twice")
        self._in_use[pages] = False
        self._free_starts += starts[::-1].tolist()


def page_slots(starts: Slots | list[int], page_size: int) -> Slots:
    """Every slot of the pages that begin at `starts`."""
    slots: Slots = np.add.outer(np.asarray(starts, np.int32), np.arange(page_size, dtype=np.int32))
    return slots.ravel()
