"""The cache group of a draft model that keeps every token. The target never waits for it.

A busy pod doesn't draft, and then computes nothing here. So a sequence may have fewer tokens in this group
than in the others, and catches up when it drafts again. The prefix cache gets only pages that are complete.
"""

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.settings import TokenIndexMode
from pod_engine.cache.full import FullAllocation, FullGroup
from pod_engine.cache.group import Demand, GroupAllocation, Region
from pod_engine.cache.prefix_cache import Node
from pod_engine.cache.request_table import RequestTable


class LaggingGroup(FullGroup):
    """To a sequence that may not lag, such as an export, it is a full group like any other."""

    may_lag = True

    def __init__(self, number: int, num_pages: int, table: RequestTable, mode: TokenIndexMode) -> None:
        super().__init__(number, num_pages, table, mode, on_evict=lambda page_hash: None)

    def has_room(self, demand: Demand) -> bool:
        return demand.may_lag or super().has_room(demand)

    def acquire(self, demand: Demand) -> FullAllocation:
        if demand.may_lag:
            return LaggingAllocation(self, demand.hashes, self._cached_path(demand))
        return super().acquire(demand)


class LaggingAllocation(FullAllocation):
    """It takes pages only as the draft model or a transfer is about to write them."""

    def __init__(self, group: FullGroup, hashes: PageHashes, path: list[Node]) -> None:
        super().__init__(group, hashes, path)
        self.num_written = self.num_shared_tokens  # from the first token on, without a gap
        self._num_expected = 0

    def covers(self, num_tokens: int) -> bool:
        return True

    def commit(self, num_computed: int, num_readable: int) -> None:
        super().commit(min(num_computed, self.num_written), min(num_readable, self.index.num_slots))
        self.num_written = max(self.num_written, self.num_shared_tokens)

    def expect(self, prefill_end: int) -> Region:
        """Nothing, if there is no room."""
        if not self.grow(prefill_end):
            return Region(self._pool.number, prefill_end, self.index.read(0, 0))
        self._num_expected = prefill_end
        return super().expect(prefill_end)

    def receive(self, num_tokens: int) -> None:
        """A transfer or a tier has brought what it expected below this."""
        self.num_written = max(self.num_written, min(num_tokens, self._num_expected))

    def fork(self, sibling: GroupAllocation, prefill_end: int) -> None:
        """The sibling's full pages have come from the cache, and the rest is cheap to compute."""
