"""What every kind of cache group does for the manager, and what one sequence holds in it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvrelay_core.page_hash import PageHashes
from pod_engine.cache.allocator import Slots
from pod_engine.cache.changes import Changes

# A chat template may end a prompt with a few tokens, such as <think>, that the next turn's history lacks.
TEMPLATE_TAIL = 8


class Region(NamedTuple):
    """Places in one group's pool: the slots of the positions from `start`, or from 0 a single state."""

    group: int
    start: int
    places: Slots

    @property
    def end(self) -> int:
        return self.start + len(self.places)


class Cached(Protocol):
    """A page or a snapshot in the prefix cache. Its memory stays as it is while `find` gives it."""

    start: int  # its first place


class Copy(NamedTuple):
    group: int
    source: Slots
    target: Slots


@dataclass(frozen=True)
class Demand:
    """What a sequence asks of the cache as it is admitted. All numbers are tokens."""

    hashes: PageHashes
    num_prompt: int
    num_readable: int  # so many may come from the cache
    prefill_end: int  # so many are computed before its next decode row
    num_slots: int  # those, and that row's if this pod decodes it
    chunk: int  # the most that one forward will compute
    num_cached: int = 0  # every group can serve so many
    num_seen: int = 0  # some group can, so an earlier prompt began with them too
    is_filled: bool = False  # a transfer or a sibling will supply the rest, up to `prefill_end`
    may_lag: bool = False  # it can do without the groups that may lag


class GroupAllocation(ABC):
    """One sequence's part of a group's pool."""

    @abstractmethod
    def commit(self, num_computed: int, num_readable: int) -> None:
        """Give the prefix cache what is now complete, and let go of what is no longer needed."""

    @abstractmethod
    def skip_to(self, num_tokens: int) -> None:
        """Go on from a longer prefix, which the group has just said that it can serve."""

    @abstractmethod
    def expect(self, prefill_end: int) -> Region:
        """Where a transfer must write."""

    @abstractmethod
    def fork(self, sibling: "GroupAllocation", prefill_end: int) -> Copy | None:
        """Take what is missing from a sequence that has just computed the same tokens."""

    @abstractmethod
    def sendable(self, start: int, prefill_end: int, *, is_done: bool) -> Region:
        """From `start` on: what a decode pod will need, as far as it now stays in place until the release."""

    @abstractmethod
    def release(self) -> None: ...


class CacheGroup(ABC):
    """The layers that cache alike, and their pool. Prefixes are measured in whole pages."""

    # To go on from a prefix takes the entries of its last so many pages. 0 is all of them.
    lookback = 0
    may_lag = False  # a sequence can go on without its entries, as lagging.py explains

    def __init__(self, number: int, changes: Changes[bytes]) -> None:
        self.number = number
        self.changes = changes

    @abstractmethod
    def longest_hit(self, hashes: PageHashes, known: int, limit: int) -> int:
        """The longest prefix that it can serve, up to `limit`. The sequence holds the first `known` pages."""

    @abstractmethod
    def find(self, page_hash: bytes) -> Cached | None:
        """It changes nothing, so any thread may call it."""

    def fits_with_hit(self, demand: Demand) -> bool:
        """Whether the whole pool would do, if the sequence began by holding its cached prefix."""
        return True

    @abstractmethod
    def has_room(self, demand: Demand) -> bool: ...

    @abstractmethod
    def acquire(self, demand: Demand) -> GroupAllocation:
        """Only if it has room."""

    def forget(self, page_hash: bytes) -> None:  # noqa: B027
        """Drop this page's entry, which is of no use now that another group has evicted the page."""
