"""The cache group of a hybrid model's recurrent states. A prefix is usable where it has a snapshot."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from kvrelay_core.page_hash import PageHashes, longest_prefix
from pod_engine.cache.changes import Changes
from pod_engine.cache.group import CacheGroup, Demand, GroupAllocation, Region

NO_STATE = 0  # never handed out. It stands for the empty past, and padded rows name it


@dataclass(eq=False, slots=True)
class Snapshot:
    start: int  # its state
    was_hit: bool = False


class StateGroup(CacheGroup):
    """A state is written once, by a forward or a transfer, and never changed. So sharing one copies nothing.

    It is free again when its last holder drops it. A snapshot is one more holder, which gives way when
    states run out, least recently used first.
    """

    lookback = 1

    def __init__(self, number: int, num_states: int, page_size: int) -> None:
        super().__init__(number, Changes[bytes]())
        self.page_size = page_size
        self._free = list(range(num_states, NO_STATE, -1))
        self._holders = [0] * (num_states + 1)
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()  # by the hash of the prefix's last page

    def longest_hit(self, hashes: PageHashes, known: int, limit: int) -> int:
        return longest_prefix(lambda page: hashes[page] in self._snapshots, 1, known, limit)

    def has_room(self, demand: Demand) -> bool:
        """The pool has two states for each sequence that may run."""
        return True

    def acquire(self, demand: Demand) -> "StateAllocation":
        allocation = StateAllocation(self, demand.hashes)
        if demand.num_cached:
            allocation.skip_to(demand.num_cached)
        return allocation

    def alloc_reserved(self) -> int:
        """One of a running sequence's two."""
        if (state := self.alloc()) is None:
            raise RuntimeError("the pool has fewer than two states for each running sequence")
        return state

    def alloc(self) -> int | None:
        if not self._free:
            unused = (name for name, each in self._snapshots.items() if self._holders[each.start] == 1)
            if (oldest := next(unused, None)) is None:
                return None
            self.forget(oldest)
        return self.hold(self._free.pop())

    def hold(self, state: int) -> int:
        self._holders[state] += state != NO_STATE
        return state

    def drop(self, state: int) -> None:
        if state != NO_STATE:
            self._holders[state] -= 1
            if not self._holders[state]:
                self._free.append(state)

    def find(self, page_hash: bytes) -> Snapshot | None:
        return self._snapshots.get(page_hash)

    def use(self, page_hash: bytes) -> int:
        """The state of a snapshot, which is then the last to go."""
        self._snapshots.move_to_end(page_hash)
        self._snapshots[page_hash].was_hit = True
        return self._snapshots[page_hash].start

    def snapshot(self, page_hash: bytes, state: int) -> bool:
        """Return whether the prefix had none yet."""
        if self.find(page_hash):
            self.use(page_hash)
            return False
        self._snapshots[page_hash] = Snapshot(self.hold(state))
        self.changes.note(page_hash, stored=True)
        return True

    def demote(self, page_hash: bytes) -> None:
        """Make a snapshot the first to go, unless it has been of use."""
        if (snapshot := self.find(page_hash)) and not snapshot.was_hit:
            self._snapshots.move_to_end(page_hash, last=False)

    def forget(self, page_hash: bytes) -> None:
        if snapshot := self._snapshots.pop(page_hash, None):
            self.drop(snapshot.start)
            self.changes.note(page_hash, stored=False)


class StateAllocation(GroupAllocation):
    def __init__(self, group: StateGroup, hashes: PageHashes) -> None:
        self.current = NO_STATE  # after the last computed token
        self.incoming = NO_STATE  # the one that a transfer is writing
        self._group = group
        self._hashes = hashes

    def switch(self, state: int) -> None:
        old, self.current = self.current, self._group.hold(state)
        self._group.drop(old)

    def commit(self, num_computed: int, num_readable: int) -> None:
        """The scheduler's `Recurrence` decides which states to keep."""

    def skip_to(self, num_tokens: int) -> None:
        self.switch(self._group.use(self._hashes[num_tokens // self._group.page_size - 1]))

    def expect(self, prefill_end: int) -> Region:
        self.incoming = self._group.alloc_reserved()
        return self._region([self.incoming])

    def stop_expecting(self) -> None:
        self._group.drop(self.incoming)
        self.incoming = NO_STATE

    def fork(self, sibling: GroupAllocation, prefill_end: int) -> None:
        assert isinstance(sibling, StateAllocation)
        self.switch(sibling.current)

    def sendable(self, start: int, prefill_end: int, *, is_done: bool) -> Region:
        return self._region([self.current] * (is_done and not start))

    def release(self) -> None:
        self.stop_expecting()
        self.switch(NO_STATE)

    def _region(self, states: list[int]) -> Region:
        return Region(self._group.number, 0, np.array(states, np.int32))
