"""What a pod needs of its cache tiers, which kvtransfer.tiers provides."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from kvrelay_core.tiers import Key, Piece, TierLoad
from pod_engine.scheduler.tiering import Tiers


class PodTiers(Tiers, Protocol):
    """These are for the event loop."""

    async def start(self) -> None:
        """Learn what they hold."""

    async def run(self) -> None:
        """Until cancelled, or until it raises what nobody expected."""

    async def flush(self) -> None:
        """Wait a little for the saves that are under way."""

    def loads(self) -> tuple[TierLoad, ...]: ...

    def pieces(self, keys: Sequence[Key]) -> AsyncIterator[Piece]:
        """For another pod: those of the blocks that this one has."""
