"""A tier on this machine. Its store works on a thread of its own, and takes one save at a time."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.tiers import MARK, Key, Peer, TierLoad
from kvtransfer.tiers.blocks import BATCH_BYTES, Block, Blocks
from kvtransfer.tiers.store import Store, TierError
from kvtransfer.tiers.tier import Tier
from pod_engine.scheduler.tiering import Save
from pod_engine.serving.pod import Pod

_MAX_WAITING_SAVES = 256  # the pool has lost the pages of older ones
# A save in one burst takes a core from some steps, and shows in their streams. So it rests often.
_PACED_BYTES = 512 << 10
_REST_PER_WORK = 15
_MAX_REST_S = 0.05

T = TypeVar("T")


class LocalTier(Tier):
    def __init__(self, name: str, pod: Pod, blocks: Blocks, store: Store) -> None:
        super().__init__(name, pod, blocks)
        self.store = store
        self._thread = ThreadPoolExecutor(1, f"{name} cache")
        self._saves = deque[tuple[Save, asyncio.Event]]()
        self._has_saves = asyncio.Event()

    def load(self) -> TierLoad:
        return replace(super().load(), used_bytes=self.store.used_bytes, budget_bytes=self.store.budget_bytes)

    def last_mark(self, hashes: PageHashes | Sequence[bytes], known: int, limit: int) -> int:
        """In pages, or else `known`. For any thread."""
        return next(
            (length for length in range(limit, known, -1) if hashes[length - 1] in self._view.marks), known
        )

    def forget_marks(self, pages: Sequence[bytes], first: int) -> None:
        """Those from a page on whose block is gone."""
        marked = ((page, own) for page, own in enumerate(pages) if own in self._view.marks)
        self._thread.submit(
            self.store.discard, [Key(page, MARK, own) for page, own in marked if page >= first]
        )

    def save(self, save: Save) -> asyncio.Event:
        """The event is set once it is done with the pool's pages."""
        if len(self._saves) == _MAX_WAITING_SAVES:
            self._saves.popleft()[1].set()
        self._saves.append((save, done := asyncio.Event()))
        self._has_saves.set()
        return done

    async def run(self) -> None:
        while await self._has_saves.wait():
            self._has_saves.clear()
            while self._saves:
                save, done = self._saves.popleft()
                try:
                    await self._write(self._part_that_fits(save))
                except TierError as error:
                    self._warn(str(error))
                await self.refresh()
                done.set()

    async def refresh(self) -> None:
        try:
            self._report(*await self._call(self.store.survey))
        except TierError as error:
            self._warn(str(error))
            self._report()

    def _part_that_fits(self, save: Save) -> Save:
        """Blocks are of no use without a mark after them, and would only push out others."""
        capacity = self.store.capacity_bytes
        if not (marks := {length for length in save.marks if self._blocks.prefix_bytes(length) <= capacity}):
            raise TierError(f"a prefix is not kept, because it is too large for --{self.name}-cache-mib")
        return Save(save.pages[: max(marks)], marks)

    def _may_rest(self, save: Save) -> bool:
        """Only for the sake of steps, and while the pool is far from losing what is still to be saved."""
        pod, load = self._pod, self._pod.load
        num_pages = len(save.pages) + sum(len(each.pages) for each, _ in self._saves)
        is_behind = 4 * num_pages > load.pages.total or 2 * len(self._saves) > _MAX_WAITING_SAVES
        is_awaited = load.waiting or pod.draining.is_set()
        return bool(load.running or pod.info.shares_cores) and not (is_behind or is_awaited)

    async def _write(self, save: Save) -> None:
        """Up to the first needed block that the pool has lost, or that there is no room for."""
        keys = self._blocks.keys_of(save)
        held = await self._call(lambda: self.store.begin_save(keys))
        max_bytes = min(_PACED_BYTES if self._may_rest(save) else BATCH_BYTES, self.store.budget_bytes // 16)
        for batch in self._blocks.batches((key for key in keys if key not in held), max_bytes):
            started = time.monotonic()
            found = await self._blocks.read([key for key in batch if key.group != MARK])
            found |= {key: b"" for key in batch if key.group == MARK}
            needed = [key for key in batch if key in found or not self._blocks.may_lag(key)]
            whole = {key: found[key] for key in itertools.takewhile(found.__contains__, needed)}
            if (whole and not await self._put(whole)) or len(whole) < len(needed):
                return
            if self._may_rest(save):
                await asyncio.sleep(min(_MAX_REST_S, _REST_PER_WORK * (time.monotonic() - started)))

    async def _put(self, entries: dict[Key, bytes]) -> bool:
        seal = self._blocks.seal
        return await self._call(
            lambda: self.store.put({key: seal(key, data) for key, data in entries.items()})
        )

    async def _fetch(self, keys: Sequence[Key], peer: Peer | None) -> dict[Key, Block]:
        def get() -> tuple[dict[Key, Block], list[Key]]:
            found = self.store.get(keys)
            return found, [key for key, block in found.items() if not self._blocks.is_intact(key, block)]

        found, damaged = await self._call(get)
        if damaged:
            self._warn("an entry is damaged, short or foreign, and counts as a miss")
            self._thread.submit(self.store.discard, damaged)
        return {key: block for key, block in found.items() if key not in damaged}

    async def _call(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
