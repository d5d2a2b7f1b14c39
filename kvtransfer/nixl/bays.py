"""Buffers in which a frame's scattered pages lie end to end, so that NIXL moves them in few copies.

NIXL makes one copy for each head of each layer in each stretch of neighbouring pages. For 32 scattered pages
of Llama-3.1-8B that is 8,192 copies of 8 KiB. Out of a bay, or into one, it is 256.
"""

import asyncio
from collections.abc import Hashable

NUM_BAYS = 4
_MAX_BAYS_OF_A_LEASE = 2  # one is filled while the other is fetched


class Bays:
    """Who holds each of a cache group's bays. Their blocks are negative, unlike the pool's."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages  # of each
        self._holders: dict[int, Hashable | None] = dict.fromkeys(range(-NUM_BAYS * num_pages, 0, num_pages))
        self._freed = asyncio.Event()

    def take(self, holder: Hashable, num_pages: int) -> list[int] | None:
        """The first blocks of a free bay, or None. It doesn't wait: another holder's peer may be stuck."""
        first = next((first for first, own in self._holders.items() if own is None), None)
        if first is None:
            return None
        self._holders[first] = holder
        return list(range(first, first + num_pages))

    def free(self, holder: Hashable, first_block: int | None = None) -> None:
        """The holder's bay that starts there, or all of its bays."""
        for first in self._held_by(holder):
            if first_block in (None, first):
                self._holders[first] = None
        self._freed.set()

    async def wait_for_turn(self, holder: Hashable) -> None:
        """Until it may take another bay, or holds none that it could wait for."""
        while (count := len(self._held_by(holder))) >= _MAX_BAYS_OF_A_LEASE or (
            count and None not in self._holders.values()
        ):
            self._freed.clear()
            await self._freed.wait()

    def _held_by(self, holder: Hashable) -> list[int]:
        return [first for first, own in self._holders.items() if own == holder]
