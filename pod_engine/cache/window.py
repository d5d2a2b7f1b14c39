"""The cache group of layers with a sliding window. A prefix is usable where its last window's pages are."""

from collections import OrderedDict
from dataclasses import dataclass

from kvrelay_core.page_hash import PageHashes, longest_prefix
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.changes import Changes
from pod_engine.cache.group import TEMPLATE_TAIL, Demand, Region
from pod_engine.cache.paged import PageAllocation, PagedGroup
from pod_engine.cache.request_table import RequestTable


def lookback_pages(window: int, page_size: int) -> int:
    """How many pages before its own a token may attend to."""
    return max(1, -(-(window - 1) // page_size))


def min_sliding_pages(window: int, page_size: int) -> int:
    """A pool of so many holds a sequence of any length: its window, the page that it writes, and the next."""
    return lookback_pages(window, page_size) + 2


@dataclass(eq=False, slots=True)
class CachedPage:
    hash: bytes
    start: int  # its first slot
    holders: int = 0
    is_wanted: bool = False  # a sequence has gone on from it, or is likely to


class WindowGroup(PagedGroup):
    """Its prefix cache is single pages, since a page is of use without the early ones before it.

    Most pages that a prompt passes through are never hit. So that they can't flush the wanted ones, they are
    evicted first whenever they take more than a quarter of the pool.
    """

    def __init__(
        self, number: int, num_pages: int, table: RequestTable, mode: TokenIndexMode, window: int
    ) -> None:
        super().__init__(number, Changes[bytes](), num_pages, table, mode)
        self.lookback = lookback_pages(window, self.page_size)
        self.pages: dict[bytes, CachedPage] = {}
        self._min_pages = min_sliding_pages(window, self.page_size)
        # The pages that no sequence holds, oldest first.
        self._wanted, self._passed = OrderedDict[CachedPage, None](), OrderedDict[CachedPage, None]()

    @property
    def num_evictable_pages(self) -> int:
        return len(self._wanted) + len(self._passed)

    def first_needed(self, num_tokens: int) -> int:
        """The first page that is needed to go on from here, or from the last page boundary before."""
        return max(0, num_tokens // self.page_size - self.lookback)

    def longest_hit(self, hashes: PageHashes, known: int, limit: int) -> int:
        return longest_prefix(lambda page: hashes[page] in self.pages, self.lookback, known, limit)

    def find(self, page_hash: bytes) -> CachedPage | None:
        return self.pages.get(page_hash)

    def fits_with_hit(self, demand: Demand) -> bool:
        _, hits, num_own = self._plan(demand)
        return len(hits) + num_own <= self.allocator.num_pages

    def has_room(self, demand: Demand) -> bool:
        _, hits, num_own = self._plan(demand)
        return num_own + sum(not page.holders for page in hits) <= self.num_available_pages

    def acquire(self, demand: Demand) -> "WindowAllocation":
        return WindowAllocation(self, demand, *self._plan(demand))

    def hold(self, page: CachedPage, *, is_wanted: bool = True) -> CachedPage:
        self._queue_of(page).pop(page, None)
        page.holders += 1
        page.is_wanted |= is_wanted
        return page

    def let_go(self, page: CachedPage) -> None:
        page.holders -= 1
        if not page.holders:
            self._queue_of(page)[page] = None

    def insert(self, page_hash: bytes, start: int, *, is_wanted: bool) -> CachedPage:
        """Take over a page, unless there is one of this hash already. The caller then holds the cache's."""
        if page_hash not in self.pages:
            self.pages[page_hash] = CachedPage(page_hash, start)
            self.changes.note(page_hash, stored=True)
        return self.hold(self.pages[page_hash], is_wanted=is_wanted)

    def forget(self, page_hash: bytes) -> None:
        if (page := self.pages.get(page_hash)) and not page.holders:
            self.free([self._remove(page)])

    def _plan(self, demand: Demand) -> tuple[int, list[CachedPage], int]:
        """The first page that the sequence would hold, the cached ones from there on, and how many more."""
        first = self.first_needed(demand.prefill_end if demand.is_filled else demand.num_cached)
        hits = []
        for page in range(
            first, (demand.num_readable if demand.is_filled else demand.num_cached) // self.page_size
        ):
            if (cached := self.pages.get(demand.hashes[page])) is None:
                break
            hits.append(cached)
        # A long prompt gets room for a window and a chunk, but leaves half of a small pool to others.
        wanted = min(self.lookback + 1 + self.pages_for(demand.chunk), self.allocator.num_pages // 2)
        num_left = self.pages_for(demand.num_slots) - first - len(hits)
        return first, hits, min(num_left, max(wanted, self._min_pages))

    def _evict(self, num_pages: int) -> list[int]:
        starts = []
        for _ in range(num_pages):
            is_crowding = 4 * len(self._passed) > self.allocator.num_pages
            starts.append(
                self._remove(next(iter(self._passed if is_crowding else self._wanted or self._passed)))
            )
        return starts

    def _queue_of(self, page: CachedPage) -> OrderedDict[CachedPage, None]:
        return self._wanted if page.is_wanted else self._passed

    def _remove(self, page: CachedPage) -> int:
        del self._queue_of(page)[page], self.pages[page.hash]
        self.changes.note(page.hash, stored=False)
        return page.start


class WindowAllocation(PageAllocation):
    """It holds the pages from its window's first on. The slots of earlier positions are never read again.

    A long prompt has too few pages for all of its tokens, yet can't get stuck: for each own page that falls
    behind the window, it takes one ahead. That page is sure to be there, because the prefix cache gets an own
    page only then, or if it is in the prompt's last window, which never falls behind before the prompt's end.
    A window of one page is cheap to replace, so the cache gets that one at once if another can be taken now.
    """

    def __init__(
        self, group: WindowGroup, demand: Demand, first: int, hits: list[CachedPage], num_own: int
    ) -> None:
        super().__init__(group)
        self._group = group
        self._demand = demand
        self._first = first
        self._first_of_last_window = group.first_needed(demand.prefill_end)
        # Later prompts are likeliest to go on from this one's end, or where it parts from an earlier one.
        self._first_for_next_turn = group.first_needed(demand.num_prompt - 1 - TEMPLATE_TAIL)
        self._before_parting = range(group.first_needed(demand.num_seen), demand.num_seen // group.page_size)
        self._num_whole = first + len(hits)  # pages that are written to their end
        self._cached = {number: group.hold(page) for number, page in enumerate(hits, first)}
        self._place(0, [0] * first + [page.start for page in hits])
        self._append(num_own)

    @property
    def num_shared_tokens(self) -> int:
        return self._num_whole * self._group.page_size

    def covers(self, num_tokens: int) -> bool:
        return num_tokens <= self._demand.num_slots or super().covers(num_tokens)

    def commit(self, num_computed: int, num_readable: int) -> None:
        if (num_whole := num_computed // self._group.page_size) > self._num_whole:
            for number in range(max(self._num_whole, self._first_of_last_window), num_whole):
                self._share(number)
            self._num_whole = num_whole
            self._take_ahead(self._slide(self._group.first_needed(num_computed)))
            if (
                self._group.lookback == 1
                and self._first not in self._cached
                and self._group.num_available_pages
            ):
                self._take_ahead(1)
                self._share(self._first)

    def skip_to(self, num_tokens: int) -> None:
        group, size = self._group, self._group.page_size
        first, end, end_held = (
            group.first_needed(num_tokens),
            num_tokens // size,
            self.index.num_slots // size,
        )
        first_hit = max(first, self._num_whole)
        hits = {
            number: group.hold(group.pages[self._demand.hashes[number]]) for number in range(first_hit, end)
        }
        group.free(unwritten := self._starts(self._num_whole, min(end, end_held)))
        num_own = len(unwritten) + self._slide(first)
        self._place(end_held, [0] * (first_hit - end_held))
        self._place(first_hit, [page.start for page in hits.values()])
        self._cached |= hits
        self._num_whole = end
        self._take_ahead(num_own)

    def sendable(self, start: int, prefill_end: int, *, is_done: bool) -> Region:
        start = max(start, self._first_of_last_window * self._group.page_size)
        return super().sendable(start, prefill_end, is_done=is_done)

    def release(self) -> None:
        group = self._group
        # The last page is evicted first. If these reach back to the start, a shorter prefix stays usable.
        for number in reversed(range(self._first, self._num_whole)):
            self._share(number)
            group.let_go(self._cached.pop(number))
        group.allocator.free(self.index.read(self.num_shared_tokens, self.index.num_slots))
        group.table.return_row(self.index.row)

    def _share(self, number: int) -> None:
        """Give the cache a whole page, or switch to its duplicate there."""
        if number not in self._cached:
            (own_start,) = self._starts(number, number + 1)
            is_wanted = number >= self._first_for_next_turn or number in self._before_parting
            page = self._cached[number] = self._group.insert(
                self._demand.hashes[number], own_start, is_wanted=is_wanted
            )
            if page.start != own_start:
                self._place(number, [page.start])
                self._group.free([own_start])

    def _slide(self, first: int) -> int:
        """Let go of the whole pages before this one. Return how many of them were its own."""
        behind = range(self._first, min(first, self._num_whole))
        num_own = sum(number not in self._cached for number in behind)
        for number in behind:
            self._share(number)
            self._group.let_go(page := self._cached.pop(number))
            # Another prompt may part from this one anywhere, but none goes on from the middle of an answer.
            if number * self._group.page_size >= self._demand.num_prompt:
                self._group.forget(page.hash)
        self._first = first
        return num_own

    def _take_ahead(self, num_pages: int) -> None:
        self._append(min(num_pages, self._group.pages_for(self._demand.num_slots - self.index.num_slots)))
