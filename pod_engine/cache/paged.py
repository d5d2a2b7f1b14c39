"""What the groups that keep a slot for each token have in common."""

from abc import abstractmethod

from kvrelay_core.report import PageCounts
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.allocator import Allocator, Slots, page_slots
from pod_engine.cache.changes import Changes
from pod_engine.cache.group import CacheGroup, Copy, GroupAllocation, Region
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.token_index import TOKEN_INDEXES


class PagedGroup(CacheGroup):
    def __init__(
        self, number: int, changes: Changes[bytes], num_pages: int, table: RequestTable, mode: TokenIndexMode
    ) -> None:
        super().__init__(number, changes)
        self.page_size = table.page_size
        self.allocator = Allocator(num_pages, table.page_size)
        self.table = table
        self.index_type = TOKEN_INDEXES[mode]

    @property
    @abstractmethod
    def num_evictable_pages(self) -> int: ...

    @property
    def num_available_pages(self) -> int:
        return self.allocator.num_free_tokens // self.page_size + self.num_evictable_pages

    def counts(self) -> PageCounts:
        total, cached, available = (
            self.allocator.num_pages,
            self.num_evictable_pages,
            self.num_available_pages,
        )
        return PageCounts(total, available - cached, cached, held=total - available)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def alloc(self, num_pages: int) -> Slots:
        """So many must be available."""
        if (missing := num_pages - self.allocator.num_free_tokens // self.page_size) > 0:
            self.free(self._evict(missing))
        return self.allocator.alloc(num_pages * self.page_size)

    def free(self, starts: list[int]) -> None:
        if starts:
            self.allocator.free(page_slots(starts, self.page_size))

    @abstractmethod
    def _evict(self, num_pages: int) -> list[int]:
        """Take the least recently used pages out of the prefix cache, and return their first slots."""


class PageAllocation(GroupAllocation):
    """A sequence's pages, by position. Some belong to the prefix cache, and the rest are its own."""

    def __init__(self, group: PagedGroup) -> None:
        self.index = group.index_type(group.table, group.table.take_row())
        self._pool = group

    @property
    @abstractmethod
    def num_shared_tokens(self) -> int:
        """From here on all of its pages are its own. No forward or transfer writes before that."""

    def covers(self, num_tokens: int) -> bool:
        """Whether it is sure of a slot for each of so many tokens."""
        return num_tokens <= self.index.num_slots

    def grow(self, num_tokens: int) -> bool:
        """Hold slots up to `num_tokens`, if there is room."""
        num_pages = self._pool.pages_for(num_tokens - self.index.num_slots)
        if num_pages > self._pool.num_available_pages:
            return False
        self._append(num_pages)
        return True

    def expect(self, prefill_end: int) -> Region:
        return self._region(min(self.num_shared_tokens, prefill_end), prefill_end)

    def fork(self, sibling: GroupAllocation, prefill_end: int) -> Copy | None:
        assert isinstance(sibling, PageAllocation)
        group, start, slots = self.expect(prefill_end)
        return Copy(group, sibling.index.read(start, prefill_end), slots) if len(slots) else None

    def sendable(self, start: int, prefill_end: int, *, is_done: bool) -> Region:
        """An own page may yet be swapped for a duplicate and freed, unless it is the last, partial one."""
        return self._region(start, max(start, prefill_end if is_done else self.num_shared_tokens))

    def _region(self, start: int, end: int) -> Region:
        return Region(self._pool.number, start, self.index.read(start, end))

    def _starts(self, first_page: int, end_page: int) -> list[int]:
        size = self._pool.page_size
        starts: list[int] = self.index.read(first_page * size, end_page * size)[::size].tolist()
        return starts

    def _place(self, first_page: int, starts: list[int]) -> None:
        if starts:
            self.index.write(first_page * self._pool.page_size, page_slots(starts, self._pool.page_size))

    def _append(self, num_pages: int) -> None:
        if num_pages > 0:
            self.index.write(self.index.num_slots, self._pool.alloc(num_pages))
