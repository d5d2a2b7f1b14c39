"""What a way of moving pages must do. The lease, and all that is said on it, is the same for each."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator

from kvtransfer.messages import Frame, Push
from kvtransfer.shard import Shards
from kvtransfer.slices import FLOAT_BYTES
from pod_engine.cache.allocator import Slots
from pod_engine.ranks.spread import Spread


class TransferError(Exception):
    """A transfer ended early. What arrived before that is whole."""


class Transport(ABC):
    """A pod has one, and uses it on the event loop."""

    # If the decode pod fetches pages after their frame has come, the prefill pod keeps them until it ends the
    # lease, or for this long after the last frame. Checksums catch what comes later still.
    loan_s = 0.0

    def __init__(self, shards: Shards, spread: Spread) -> None:
        self.slot_bytes = spread.shape.slot_bytes
        self.state_bytes = spread.state_width * FLOAT_BYTES
        self._shards = shards

    @abstractmethod
    def frames(self, start: int, slots: Slots, state: int, lease: Hashable) -> Iterator[Frame]:
        """For these slots, and then for the state if there is one. `lease` names what it lends for them."""

    async def wait_for_turn(self, lease: Hashable) -> None:  # noqa: B027
        """Until the decode pod has fetched enough of this lease's frames for another to be made."""

    def end_loan(self, lease: Hashable) -> None:  # noqa: B027
        """Take back what was lent for this lease's frames."""

    @abstractmethod
    def measure(self, frame: Frame) -> tuple[int, int]:
        """Its tokens and its bytes of state. Raises TransferError if those aren't whole."""

    @abstractmethod
    def store(
        self, frame: Frame, slots: Slots, state: int, offset: int, ask: Callable[[Push], None]
    ) -> Awaitable[None] | None:
        """Write its pages to the slots, or its state from that offset on.

        It returns None if the writes have ended. Otherwise they have once the result has, also if it raises
        or is cancelled.
        """

    def push(self, push: Push, lease: Hashable) -> None:
        """Do what a decode pod's `store` has asked for."""
        raise TransferError("this transport offers nothing to push")

    def num_bytes(self, frame: Frame) -> int:
        num_tokens, num_state_bytes = self.measure(frame)
        return num_tokens * self.slot_bytes + num_state_bytes

    def fence(self) -> None:
        """Put the model's work from now on behind the writes that have ended."""
        self._shards.call("fence")
