"""What host memory and the disk have in common: blocks and marks within a budget, evicted by use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from kvrelay_core.tiers import Key
from kvtransfer.tiers.blocks import Block
from pod_engine.cache.changes import Changes


class TierError(Exception):
    """A tier can't do this now. It may later."""


class Store(ABC):
    """It is for one thread, on which its calls may wait, and raise TierError.

    The entries of one save count as used together, and the last keys go first. So a prefix shrinks from its
    end, and a mark goes before any block that it needs.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.capacity_bytes = budget_bytes  # the part of that which blocks may fill
        self.used_bytes = 0  # as of the last `survey`
        self._marks: set[bytes] = set()
        self._changes = Changes[bytes]()

    @abstractmethod
    def begin_save(self, keys: Sequence[Key]) -> set[Key]:
        """Return those that it has, which now count as just used."""

    @abstractmethod
    def put(self, entries: Mapping[Key, Block]) -> bool:
        """More of that save. Return False if there is no room without evicting its own entries."""

    @abstractmethod
    def get(self, keys: Sequence[Key]) -> dict[Key, Block]: ...

    @abstractmethod
    def discard(self, keys: Sequence[Key]) -> None: ...

    def survey(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The marks that have come, and those that have gone, since the last call."""
        return self._changes.take()

    def _note_marks(self, hashes: Iterable[bytes], *, stored: bool) -> None:
        for page_hash in hashes:
            if stored != (page_hash in self._marks):
                (self._marks.add if stored else self._marks.remove)(page_hash)
                self._changes.note(page_hash, stored=stored)
