"""The cache group of layers that attend to every token. A prefix is usable where all of its pages are."""

import bisect
from collections.abc import Callable

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.group import Demand
from pod_engine.cache.paged import PageAllocation, PagedGroup
from pod_engine.cache.prefix_cache import Node, PrefixCache
from pod_engine.cache.request_table import RequestTable


class FullGroup(PagedGroup):
    def __init__(
        self,
        number: int,
        num_pages: int,
        table: RequestTable,
        mode: TokenIndexMode,
        on_evict: Callable[[bytes], None],
    ) -> None:
        self.cache = PrefixCache()
        super().__init__(number, self.cache.changes, num_pages, table, mode)
        self._on_evict = on_evict

    @property
    def num_evictable_pages(self) -> int:
        return self.cache.num_evictable_pages

    def longest_hit(self, hashes: PageHashes, known: int, limit: int) -> int:
        """A cached page implies every page before it."""
        return bisect.bisect_left(
            range(limit), True, lo=known, key=lambda page: not self.cache.find(hashes[page])
        )

    def find(self, page_hash: bytes) -> Node | None:
        return self.cache.find(page_hash)

    def has_room(self, demand: Demand) -> bool:
        path = self._cached_path(demand)
        num_locked = sum(node.locks > 0 for node in path)  # the others count as available, and won't be
        return self.pages_for(demand.num_slots) - num_locked <= self.num_available_pages

    def acquire(self, demand: Demand) -> "FullAllocation":
        """The whole prompt at once, so that none gets stuck half done."""
        allocation = FullAllocation(self, demand.hashes, self._cached_path(demand))
        allocation.grow(demand.num_slots)
        return allocation

    def _cached_path(self, demand: Demand) -> list[Node]:
        path: list[Node] = []
        while len(path) < demand.num_readable // self.page_size and (
            node := self.cache.find(demand.hashes[len(path)])
        ):
            path.append(node)
        return path

    def _evict(self, num_pages: int) -> list[int]:
        evicted = self.cache.evict(num_pages)
        for node in evicted:
            self._on_evict(node.hash)
        return [node.start for node in evicted]


class FullAllocation(PageAllocation):
    """Its first `tip.depth` pages belong to the prefix cache, and are locked through `tip`.

    They may reach past what the other groups can serve. The sequence then computes those tokens again for the
    others' sake, and stores nothing here for them.
    """

    def __init__(self, group: FullGroup, hashes: PageHashes, path: list[Node]) -> None:
        super().__init__(group)
        self.tip = path[-1] if path else group.cache.root
        self._cache = group.cache
        self._hashes = hashes
        self._cache.lock(self.tip)
        self._place(0, [node.start for node in path])

    @property
    def num_shared_tokens(self) -> int:
        return self.tip.depth * self._pool.page_size

    def commit(self, num_computed: int, num_readable: int) -> None:
        """Wherever the cache already has a page, the sequence switches to that one and frees its own."""
        size, cache, old_tip = self._pool.page_size, self._cache, self.tip
        tip, starts, spare = old_tip, [], []
        for page in range(old_tip.depth, max(num_computed, num_readable) // size):
            node = cache.find(self._hashes[page])
            if node is None and page >= num_computed // size:
                break
            (own_start,) = self._starts(page, page + 1)
            if node is not None:
                spare.append(own_start)
            tip = node or cache.insert(tip, self._hashes[page], own_start)
            starts.append(tip.start)
        if tip is old_tip:
            return
        cache.lock(tip)
        cache.unlock(old_tip)
        self.tip = tip
        if spare:
            self._place(old_tip.depth, starts)
            self._pool.free(spare)

    def skip_to(self, num_tokens: int) -> None:
        """`commit` has taken those pages already."""

    def release(self) -> None:
        self._pool.allocator.free(self.index.read(self.num_shared_tokens, self.index.num_slots))
        self._cache.unlock(self.tip)
        self._pool.table.return_row(self.index.row)
