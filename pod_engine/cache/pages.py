"""Moves pages between the allocator, sequences and the prefix cache."""

from dataclasses import dataclass

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import PageCounts
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.allocator import Allocator, Slots, page_slots
from pod_engine.cache.prefix_cache import Node, PrefixCache
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import NO_STATE, States
from pod_engine.cache.token_index import TOKEN_INDEXES, TokenIndex


@dataclass(eq=False)
class PageAllocation:
    """A sequence's pages.

    The first `tip.depth` of them belong to the prefix cache. They are locked through `tip`, and stay in
    their place until the allocation is released. The rest are the sequence's own.
    """

    index: TokenIndex
    tip: Node
    state: int = NO_STATE  # of a hybrid model: after the last computed token
    incoming: int = NO_STATE  # the state that a transfer is writing


class Pages:
    """Call it only between forwards: a page that it frees may be handed out again at once."""

    def __init__(
        self, allocator: Allocator, table: RequestTable, mode: TokenIndexMode, states: States | None = None
    ) -> None:
        self.page_size = allocator.page_size
        self.allocator = allocator
        self.table = table
        self.cache = PrefixCache()
        self.states = states
        self._index_type = TOKEN_INDEXES[mode]

    def counts(self) -> PageCounts:
        total, cached = self.allocator.num_pages, self.cache.num_evictable_pages
        free = self.allocator.num_free_tokens // self.page_size
        return PageCounts(total, free, cached, held=total - free - cached)

    def take_changes(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The prefixes that became usable, and that stopped being so. A hybrid model's need a snapshot."""
        pages = self.cache.changes.take()
        return self.states.changes.take() if self.states else pages

    def num_shared_tokens(self, allocation: PageAllocation) -> int:
        return allocation.tip.depth * self.page_size

    def acquire(self, hashes: PageHashes, num_readable: int, num_tokens: int) -> PageAllocation | None:
        """Hold slots for `num_tokens`, if there is room. The first `num_readable` may come from the cache."""
        if not self.table.num_free_rows:
            return None
        tip, starts = self.cache.root, []
        while tip.depth < num_readable // self.page_size and (node := self.cache.find(hashes[tip.depth])):
            tip = node
            starts.append(node.start)
        self.cache.lock(tip)  # first, or making room could evict the match
        own = self._alloc(num_tokens - tip.depth * self.page_size)
        if own is None:
            self.cache.unlock(tip)
            return None
        index = self._index_type(self.table, self.table.take_row())
        index.write(0, page_slots(starts, self.page_size))
        index.write(index.num_slots, own)
        return PageAllocation(index, tip)

    def grow(self, allocation: PageAllocation, num_tokens: int) -> bool:
        """Hold slots for `num_tokens`, if there is room."""
        index = allocation.index
        if num_tokens > index.num_slots:
            slots = self._alloc(num_tokens - index.num_slots)
            if slots is None:
                return False
            index.write(index.num_slots, slots)
        return True

    def share(
        self, allocation: PageAllocation, hashes: PageHashes, num_written: int, num_readable: int
    ) -> None:
        """Give the cache the full pages that are written, and take from it any that may be read.

        Wherever the cache already has a page, the sequence switches to that one and frees its own.
        """
        size, old_tip = self.page_size, allocation.tip
        tip, starts, spare = old_tip, [], []
        for page in range(old_tip.depth, max(num_written, num_readable) // size):
            node = self.cache.find(hashes[page])
            if node is None and page >= num_written // size:
                break
            own_start = int(allocation.index.read(page * size, page * size + 1)[0])
            if node is not None:
                spare.append(own_start)
            tip = node or self.cache.insert(tip, hashes[page], own_start)
            starts.append(tip.start)
        if tip is old_tip:
            return
        self.cache.lock(tip)
        self.cache.unlock(old_tip)
        allocation.tip = tip
        if spare:
            allocation.index.write(old_tip.depth * size, page_slots(starts, size))
            self.allocator.free(page_slots(spare, size))

    def release(self, allocation: PageAllocation) -> None:
        self.allocator.free(
            allocation.index.read(self.num_shared_tokens(allocation), allocation.index.num_slots)
        )
        self.cache.unlock(allocation.tip)
        self.table.return_row(allocation.index.row)

    def _alloc(self, num_tokens: int) -> Slots | None:
        num_pages = -(-num_tokens // self.page_size)
        missing = num_pages - self.allocator.num_free_tokens // self.page_size
        if missing > self.cache.num_evictable_pages:
            return None
        if missing > 0:
            evicted = self.cache.evict(missing)
            self.allocator.free(page_slots([node.start for node in evicted], self.page_size))
            if self.states:
                for node in evicted:
                    self.states.forget(node.hash)
        return self.allocator.alloc(num_pages * self.page_size)
