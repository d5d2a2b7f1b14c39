"""Answers the scheduler for all of a model's cache groups: how long a hit is, reserve, commit and release."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import PageCounts
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.full import FullGroup
from pod_engine.cache.group import CacheGroup, Demand, GroupAllocation
from pod_engine.cache.lagging import LaggingAllocation, LaggingGroup
from pod_engine.cache.paged import PageAllocation, PagedGroup
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import StateAllocation, StateGroup
from pod_engine.cache.window import WindowGroup


class PagedPool(NamedTuple):
    num_pages: int
    table: RequestTable
    window: int | None = None
    may_lag: bool = False


class Allocation:
    """All that one sequence holds."""

    def __init__(self, parts: list[GroupAllocation]) -> None:
        self.parts = parts  # by group
        self.pages = [part for part in parts if isinstance(part, PageAllocation)]
        self.row = self.pages[0].index.row  # in every group's table: they take and return rows together
        self.state = next((part for part in parts if isinstance(part, StateAllocation)), None)
        self.lagging = next((part for part in parts if isinstance(part, LaggingAllocation)), None)

    def covers(self, num_tokens: int) -> bool:
        return all(own.covers(num_tokens) for own in self.pages)

    def grow(self, num_tokens: int) -> bool:
        """Make sure of a slot for each of so many tokens, if there is room."""
        return all(own.covers(num_tokens) or own.grow(num_tokens) for own in self.pages)

    def make_room(self, num_tokens: int) -> int:
        """Hold slots up to `num_tokens` now, if there is room. Return how far they reach."""
        needed = [own for own in self.pages if own is not self.lagging]
        for own in needed:
            own.grow(num_tokens)
        return min(own.index.num_slots for own in needed)

    def commit(self, num_computed: int, num_readable: int) -> None:
        for part in self.parts:
            part.commit(num_computed, num_readable)

    def release(self) -> None:
        for part in self.parts:
            part.release()


class CacheManager:
    """Call it only between forwards: a page that it frees may be handed out again at once."""

    def __init__(self, pools: Sequence[PagedPool], mode: TokenIndexMode, num_states: int = 0) -> None:
        self.page_size = pools[0].table.page_size
        self.paged: list[PagedGroup] = [
            WindowGroup(number, num_pages, table, mode, window)
            if window
            else LaggingGroup(number, num_pages, table, mode)
            if may_lag
            else FullGroup(number, num_pages, table, mode, self._forget)
            for number, (num_pages, table, window, may_lag) in enumerate(pools)
        ]
        self.states = StateGroup(len(pools), num_states, self.page_size) if num_states else None
        self.groups: list[CacheGroup] = [*self.paged, *filter(None, [self.states])]
        # Routers hear of the entries of one group: the one that is likeliest to lack a prefix.
        self._reported = self.states or max(self.paged, key=lambda group: group.lookback)

    @property
    def lookback(self) -> int:
        """That of the entries in `take_changes`. It is 0 only if every group keeps every token."""
        return self._reported.lookback

    def counts(self) -> PageCounts:
        each = [vars(group.counts()).values() for group in self.paged if not group.may_lag]
        return PageCounts(*map(sum, zip(*each, strict=True)))

    def num_spare_tokens(self) -> float:
        """The room in the groups that keep every token."""
        spare = (group.num_available_pages for group in self.paged if not group.lookback)
        return self.page_size * min(spare, default=math.inf)

    def take_changes(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The page hashes that were stored, and those that were evicted."""
        return [group.changes.take() for group in self.groups][self._reported.number]

    def match(self, demand: Demand) -> Demand:
        """With the tokens that the sequence could start from."""
        limit = demand.num_readable // self.page_size
        num_seen = self.page_size * max(group.longest_hit(demand.hashes, 0, limit) for group in self.paged)
        demand = replace(demand, num_seen=num_seen)
        num_cached = self.longest_hit(demand.hashes, 0, demand.num_readable, demand.may_lag)
        hit = replace(demand, num_cached=num_cached)
        return hit if all(group.fits_with_hit(hit) for group in self.groups) else demand

    def acquire(self, demand: Demand) -> Allocation | None:
        """None if there is no room now."""
        if self.paged[0].table.num_free_rows and all(group.has_room(demand) for group in self.groups):
            return Allocation([group.acquire(demand) for group in self.groups])
        return None

    def catch_up(
        self, allocation: Allocation, hashes: PageHashes, num_computed: int, num_readable: int
    ) -> int:
        """After a commit: skip what others have computed meanwhile. Return how far the sequence now is."""
        num_cached = self.longest_hit(hashes, num_computed, num_readable, bool(allocation.lagging))
        if num_cached <= num_computed:
            return num_computed
        for part in allocation.parts:
            part.skip_to(num_cached)
        return num_cached

    def longest_hit(self, hashes: PageHashes, num_computed: int, num_readable: int, may_lag: bool) -> int:
        """One group's answer may be a length that another can't serve, so they are asked until all agree."""
        known, length, agreed = num_computed // self.page_size, num_readable // self.page_size, None
        while known < length != agreed:
            agreed = length
            for group in self.groups:
                if not (may_lag and group.may_lag):
                    length = group.longest_hit(hashes, known, length)
        return length * self.page_size

    def _forget(self, page_hash: bytes) -> None:
        for group in self.groups:
            group.forget(page_hash)
