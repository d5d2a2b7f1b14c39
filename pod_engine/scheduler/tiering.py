"""The scheduler's side of the cache tiers: which prefixes to bring back, which to save, and their pages."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.tiers import MARK_PERIOD, Peer
from pod_engine.cache.group import TEMPLATE_TAIL, Demand, Region
from pod_engine.cache.manager import Allocation, CacheManager
from pod_engine.scheduler.sequence import Sequence, State


@dataclass(frozen=True, eq=False)
class Restore:
    """Asks for a prefix to be written to these regions. They are the tiers' until `Scheduler.end_restore`."""

    pages: list[bytes]  # the prefix's hashes
    num_cached: int  # the pages that the pool can go on from already
    regions: tuple[Region, ...]
    peer: Peer | None
    may_lag: bool = False  # it can do without the blocks of a group that may lag
    leader: "Restore | None" = None  # is reading much the same. This one reads nothing, and ends after it


class Restored(NamedTuple):
    """How far a restore got, in pages."""

    num_pages: int
    num_lagging: int = 0  # in the group that may lag, without a gap
    tier: str = ""  # the slowest that gave a block


@dataclass(frozen=True, eq=False)
class Save:
    """Offers a prefix that the prefix cache has now. `Scheduler.end_save` answers it."""

    pages: list[bytes]
    marks: set[int]  # the lengths, in pages, from which a later prompt may go on


class Tiers(Protocol):
    """The engine's thread calls these, and none of them waits."""

    def longest_hit(self, hashes: PageHashes, known: int, limit: int, peer: Peer | None) -> int:
        """In pages: a prefix that is worth reading in place of computing, or else `known`."""

    def restore(self, restore: Restore) -> None: ...

    def recall(self, restore: Restore) -> None:
        """End it soon, with what it has."""

    def save(self, save: Save) -> None: ...


class Tiering:
    """A restore fills the prefix cache, where its sequence then finds an ordinary hit."""

    def __init__(self, cache: CacheManager) -> None:
        self.tiers: Tiers | None = None
        self._cache = cache
        self._restores: dict[Restore, tuple[Sequence, Allocation]] = {}
        self._lent: dict[Save, Allocation] = {}  # of ended sequences, so that their pages are saved first

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def begin_restore(self, sequence: Sequence, demand: Demand) -> Allocation | None:
        """It takes the room of the whole prompt, so that the sequence can start right after it."""
        if not self.tiers or sequence.has_tried_tiers:
            return None
        size, peer = self._cache.page_size, sequence.job.peer
        known = demand.num_cached // size
        length = self.tiers.longest_hit(demand.hashes, known, demand.num_readable // size, peer)
        filled = replace(demand, num_readable=length * size, prefill_end=length * size, is_filled=True)
        if length <= known or not (allocation := self._cache.acquire(filled)):
            return None
        regions = tuple(part.expect(length * size) for part in allocation.parts)
        pages = demand.hashes.first(length)
        leader = self._leader_for(pages, known)
        restore = Restore(pages, known, regions, peer, demand.may_lag, leader)
        self._restores[restore] = sequence, allocation
        self.tiers.restore(restore)
        return allocation

    def recall(self, sequence: Sequence) -> None:
        assert self.tiers
        self.tiers.recall(next(each for each, (own, _) in self._restores.items() if own is sequence))

    def end_restore(self, restore: Restore, restored: Restored) -> Sequence:
        """Give the prefix cache what has arrived, and take the rest back."""
        sequence, allocation = self._restores.pop(restore)
        if restored.num_pages > restore.num_cached:
            num_tokens = restored.num_pages * self._cache.page_size
            if allocation.lagging:
                allocation.lagging.receive(restored.num_lagging * self._cache.page_size)
            allocation.commit(num_tokens, num_tokens)
            if self._cache.states and allocation.state:
                self._cache.states.snapshot(restore.pages[-1], allocation.state.incoming)
        allocation.release()
        return sequence

    def save(self, sequence: Sequence) -> Save | None:
        """A later prompt may repeat this one, be its next turn, or part where this one did from the cache."""
        if not self.tiers:
            return None
        cache, prompt_end = self._cache, len(sequence.job.prompt) - 1
        limits = (sequence.num_computed, prompt_end, max(0, prompt_end - TEMPLATE_TAIL), sequence.num_seen)
        ends = (min(each, sequence.num_computed) for each in limits)
        hits = (cache.longest_hit(sequence.hashes, 0, end, may_lag=True) for end in ends)
        if not (marks := {hit // cache.page_size for hit in hits if hit}):
            return None
        if not cache.lookback:
            marks.update(range(1, max(marks), MARK_PERIOD))
        self.tiers.save(save := Save(sequence.hashes.first(max(marks)), marks))
        return save

    def release(self, sequence: Sequence, *, has_ended: bool) -> None:
        """In place of its allocation's `release`, which waits while the tiers use its pages."""
        if sequence.state is State.RESTORING:
            if has_ended:
                self.recall(sequence)
        elif has_ended and (save := self.save(sequence)):
            self._lent[save] = sequence.allocation
        else:
            sequence.allocation.release()

    def end_save(self, save: Save) -> None:
        if allocation := self._lent.pop(save, None):
            allocation.release()

    def reclaim(self) -> bool:
        """No stream waits for a save, which leaves out the pages that are evicted under it."""
        for save in (saves := list(self._lent)):
            self.end_save(save)
        return bool(saves)

    def _leader_for(self, pages: list[bytes], known: int) -> Restore | None:
        """A restore of which this prefix needs half or more, or its end if a window or a state is there."""
        for other in self._restores:
            length = len(other.pages)
            page = length - 1 if self._cache.lookback else (other.num_cached + length) // 2
            if not other.leader and known <= page < len(pages) and other.pages[page] == pages[page]:
                return other
        return None
