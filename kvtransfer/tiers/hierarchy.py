"""A pod's tiers together: they take the engine's saves and restores, and work on them beside its steps."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.tiers import MARK_PERIOD, Key, Peer, Piece, TierLoad
from kvtransfer.tiers import peers
from kvtransfer.tiers.blocks import Block, Blocks
from kvtransfer.tiers.local import LocalTier
from kvtransfer.tiers.tier import Tier
from pod_engine.scheduler.tiering import Restore, Restored, Save
from pod_engine.serving.pod import Pod

_REFRESH_PERIOD_S = 0.25  # how soon a pod knows what another has written to their disk
_LOAN_S = 0.25  # the longest that an ended sequence's pages wait to be saved, if a prompt needs their room
_FLUSH_S = 2.0
_START_S = 5.0


@dataclass
class _Progress:
    task: asyncio.Task[None] | None = None
    num_pages: int = 0
    num_lagging: int = 0
    slowest: Tier | None = None


class Hierarchy:
    """Blocks are written to every local tier, and read from the first tier that has them."""

    def __init__(self, pod: Pod, blocks: Blocks, local: Sequence[LocalTier], peer: Tier | None) -> None:
        self.local = local
        self._pod = pod
        self._blocks = blocks
        self._peer = peer
        self._tiers = [*local, *filter(None, [peer])]
        self._tasks: asyncio.TaskGroup | None = None
        self._restores: dict[Restore, _Progress] = {}
        self._saving: set[asyncio.Task[None]] = set()

    def longest_hit(self, hashes: PageHashes, known: int, limit: int, peer: Peer | None) -> int:
        lengths = {tier: self._reach(tier, hashes, known, limit, peer) for tier in self._tiers}
        return max((own for tier, own in lengths.items() if tier.beats_computing(own - known)), default=known)

    def restore(self, restore: Restore) -> None:
        self._on_loop(lambda tasks: self._begin_restore(restore, tasks))

    def recall(self, restore: Restore) -> None:
        self._on_loop(lambda _: (own := self._restores.get(restore)) and own.task and own.task.cancel())

    def save(self, save: Save) -> None:
        self._on_loop(lambda tasks: self._begin_save(save, tasks))

    async def start(self) -> None:
        with contextlib.suppress(TimeoutError):  # `run` finishes it
            await asyncio.wait_for(
                asyncio.shield(asyncio.gather(*(tier.refresh() for tier in self._tiers))), _START_S
            )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            try:
                for tier in self._tiers:
                    self._tasks.create_task(_keep_fresh(tier))
                for tier in self.local:
                    self._tasks.create_task(tier.run())
                await asyncio.Future()
            finally:
                self._tasks = None

    async def flush(self) -> None:
        if self._saving:
            await asyncio.wait(self._saving, timeout=_FLUSH_S)

    def loads(self) -> tuple[TierLoad, ...]:
        return tuple(tier.load() for tier in self._tiers)

    async def pieces(self, keys: Sequence[Key]) -> AsyncIterator[Piece]:
        """Only the pod that asks knows how long its prefix is, and so whether these come too slowly."""
        indexes = {key: index for index, key in enumerate(keys) if self._blocks.is_block(key)}
        for batch in self._blocks.batches(indexes):
            found = {
                key: self._blocks.seal(key, data) for key, data in (await self._blocks.read(batch)).items()
            }
            for tier in self.local:
                if lacking := [key for key in batch if key not in found]:
                    found |= await tier.read(lacking, num_pages=max(lacking).page + 1) or {}
            for key, block in found.items():
                for piece in peers.cut(indexes[key], block):
                    yield piece

    def _on_loop(self, work: Callable[[asyncio.TaskGroup], object]) -> None:
        self._pod.call_on_loop(lambda: self._tasks and work(self._tasks))

    def _reach(
        self, tier: Tier, hashes: PageHashes | list[bytes], known: int, limit: int, peer: Peer | None
    ) -> int:
        """The pages that it may have. Between two marks, only reading tells."""
        if isinstance(tier, LocalTier):
            length = tier.last_mark(hashes, known, limit)
        else:
            length = peer.num_pages if peer and known < peer.num_pages <= limit else known
        if length == known or self._blocks.needs_whole_prefix:
            return length
        return min(limit, length + MARK_PERIOD - 1)

    def _begin_save(self, save: Save, tasks: asyncio.TaskGroup) -> None:
        async def wait(events: list[asyncio.Event]) -> None:
            overdue = asyncio.get_running_loop().call_later(_LOAN_S, self._pod.end_save, save)
            for done in events:
                await done.wait()
            overdue.cancel()
            self._pod.end_save(save)

        self._saving.add(task := tasks.create_task(wait([tier.save(save) for tier in self.local])))
        task.add_done_callback(self._saving.remove)

    def _begin_restore(self, restore: Restore, tasks: asyncio.TaskGroup) -> None:
        self._restores[restore] = progress = _Progress(num_pages=restore.num_cached)
        work = self._wait_for(restore.leader) if restore.leader else self._fill(restore, progress)
        progress.task = tasks.create_task(work)
        progress.task.add_done_callback(lambda _: self._end_restore(restore))

    def _end_restore(self, restore: Restore) -> None:
        progress, name = self._restores.pop(restore), ""
        if progress.slowest and progress.num_pages > restore.num_cached:
            progress.slowest.hit_tokens += (progress.num_pages - restore.num_cached) * self._blocks.page_size
            name = progress.slowest.name
        if self._tasks:
            self._blocks.fence()
            self._pod.end_restore(restore, Restored(progress.num_pages, progress.num_lagging, name))

    async def _wait_for(self, restore: Restore) -> None:
        if (progress := self._restores.get(restore)) and progress.task:
            await asyncio.wait([progress.task])

    async def _fill(self, restore: Restore, progress: _Progress) -> None:
        known, length = restore.num_cached, len(restore.pages)
        tiers = [
            tier
            for tier in self._tiers
            if self._reach(tier, restore.pages, known, length, restore.peer) > known
        ]
        targets = self._blocks.targets_of(restore)
        lagging = {key for key in targets if restore.may_lag and self._blocks.may_lag(key)}
        progress.num_lagging = min(lagging).page if lagging else 0
        for batch in self._blocks.batches(targets):
            found = await self._read(batch, tiers, restore, progress)
            for key in batch:
                if not self._blocks.needs_whole_prefix:
                    progress.num_pages = max(known, key.page)
                if key in found:
                    await self._blocks.write(targets[key], found[key].data)
                    progress.num_lagging += key in lagging and key.page == progress.num_lagging
                elif key not in lagging:
                    return
        progress.num_pages = length

    async def _read(
        self, keys: list[Key], tiers: list[Tier], restore: Restore, progress: _Progress
    ) -> dict[Key, Block]:
        found: dict[Key, Block] = {}
        num_left = len(restore.pages) - progress.num_pages
        for tier in tiers:
            lacking = [key for key in keys if key not in found]
            if not lacking or not tier.beats_computing(num_left):
                continue
            if (own := await tier.read(lacking, num_left, restore.peer)) is None:
                continue
            if own:
                progress.slowest = max(tier, progress.slowest or tier, key=self._tiers.index)
            missed = [key.page for key in lacking if key not in own and not self._blocks.may_lag(key)]
            if missed and isinstance(tier, LocalTier):
                tier.forget_marks(restore.pages, missed[0])
            found |= own
        return found


async def _keep_fresh(tier: Tier) -> None:
    while True:
        await asyncio.sleep(_REFRESH_PERIOD_S)
        await tier.refresh()
