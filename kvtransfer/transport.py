"""What a way of moving pages must do. The lease, and all that is said on it, is the same for each."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterator

from kvtransfer.messages import Frame
from kvtransfer.shard import Shards
from kvtransfer.slices import FLOAT_BYTES
from pod_engine.cache.allocator import Slots
from pod_engine.ranks.spread import Spread


class TransferError(Exception):
    """A transfer ended early. What arrived before that is whole."""


class Transport(ABC):
    """A pod has one, and uses it on the event loop."""

    # If so, the decode pod reads the prefill pod's pages after their frame has come, so they must stay as
    # they are until it ends the lease.
    lends_pages = False

    def __init__(self, shards: Shards, spread: Spread) -> None:
        self.slot_bytes = spread.shape.slot_bytes
        self.state_bytes = spread.state_width * FLOAT_BYTES
        self._shards = shards

    @abstractmethod
    def frames(self, start: int, slots: Slots, state: int) -> Iterator[Frame]:
        """For these slots, and then for the state if there is one."""

    @abstractmethod
    def measure(self, frame: Frame) -> tuple[int, int]:
        """Its tokens and its bytes of state. Raises TransferError if those aren't whole."""

    @abstractmethod
    def store(self, frame: Frame, slots: Slots, state: int, offset: int) -> Awaitable[None] | None:
        """Write its pages to the slots, or its state from that offset on.

        It returns None if the writes have ended. Otherwise they have once the result has, also if it raises.
        """

    def num_bytes(self, frame: Frame) -> int:
        num_tokens, num_state_bytes = self.measure(frame)
        return num_tokens * self.slot_bytes + num_state_bytes

    def fence(self) -> None:
        """Put the model's work from now on behind the writes that have ended."""
        self._shards.call("fence")
