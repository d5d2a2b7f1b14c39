"""Hands out a hybrid model's recurrent states, and keeps some as snapshots of cached prefixes."""

from collections import OrderedDict

from pod_engine.cache.changes import Changes

NO_STATE = 0  # never handed out. It stands for the empty past, and padded rows name it


class States:
    """A state is written once, by a forward or a transfer, and never changed. So sharing one copies nothing.

    It is free again when its last holder drops it. A snapshot is one more holder, which gives way when
    states run out, least recently used first.
    """

    def __init__(self, num_states: int) -> None:
        self.changes = Changes()
        self._free = list(range(num_states, NO_STATE, -1))
        self._holders = [0] * (num_states + 1)
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # by the hash of the prefix's last page
        self._never_hit: set[bytes] = set()

    def alloc(self) -> int | None:
        if not self._free:
            unused = (name for name, state in self._snapshots.items() if self._holders[state] == 1)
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

    def find(self, page_hash: bytes) -> int | None:
        if page_hash in self._snapshots:
            self._snapshots.move_to_end(page_hash)
            self._never_hit.discard(page_hash)
        return self._snapshots.get(page_hash)

    def snapshot(self, page_hash: bytes, state: int) -> bool:
        """Return whether the prefix had none yet."""
        if self.find(page_hash):
            return False
        self._snapshots[page_hash] = self.hold(state)
        self._never_hit.add(page_hash)
        self.changes.note(page_hash, stored=True)
        return True

    def demote(self, page_hash: bytes) -> None:
        """Make a snapshot the first to go, unless it has been of use."""
        if page_hash in self._never_hit:
            self._snapshots.move_to_end(page_hash, last=False)

    def forget(self, page_hash: bytes) -> None:
        if state := self._snapshots.pop(page_hash, None):
            self.drop(state)
            self._never_hit.discard(page_hash)
            self.changes.note(page_hash, stored=False)
