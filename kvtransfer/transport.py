"""What a way of moving pages must do. The lease, and all that is said on it, is the same for each."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence

from kvtransfer.messages import Frame, Push
from kvtransfer.shard import Shards
from pod_engine.cache.allocator import Slots
from pod_engine.cache.group import Region


class TransferError(Exception):
    """A transfer ended early. What arrived before that is whole."""


class Transport(ABC):
    """A pod has one, and uses it on the event loop."""

    # If the decode pod fetches pages after their frame has come, the prefill pod keeps them until it ends the
    # lease, or for this long after the last frame. Checksums catch what comes later still.
    loan_s = 0.0
    # A decode pod names its memory in each lease, if it can take pages through shared memory.
    memory_name = ""

    def __init__(self, shards: Shards) -> None:
        self.stores = shards.own.stores  # by cache group
        self.place_bytes = [store.sharding.whole_bytes for store in self.stores]
        self.shards = shards

    def towards(self, memory_name: str) -> "Transport":
        """The transport with which a prefill pod serves the decode pod that has named this memory."""
        return self

    @abstractmethod
    def frames(self, regions: Sequence[Region], lease: Hashable) -> Iterator[Frame]:
        """In order. `lease` names what it lends for them."""

    async def wait_for_turn(self, lease: Hashable) -> None:  # noqa: B027
        """Until the decode pod has fetched enough of this lease's frames for another to be made."""

    def end_loan(self, lease: Hashable) -> None:  # noqa: B027
        """Take back what was lent for this lease's frames."""

    @abstractmethod
    def measure(self, frame: Frame) -> int:
        """The bytes that it brings. Raises TransferError if they don't suit its group's places."""

    @abstractmethod
    def store(self, frame: Frame, places: Slots, ask: Callable[[Push], None]) -> Awaitable[None] | None:
        """Write what it brings to these places.

        It returns None if the writes have ended. Otherwise they have once the result has, also if it raises
        or is cancelled.
        """

    def push(self, push: Push, lease: Hashable) -> None:
        """Do what a decode pod's `store` has asked for."""
        raise TransferError("this transport offers nothing to push")

    def fence(self) -> None:
        """Put the model's work from now on behind the writes that have ended."""
        self.shards.call("fence")
