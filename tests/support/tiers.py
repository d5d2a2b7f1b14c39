"""Cache tiers in tests: waiting for them, emptying a pool, and a stand-in for the scheduler's own tests."""

import asyncio
import contextlib
import os
import sqlite3
from unittest import mock

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.tiers import MARK, Key
from pod_engine.scheduler.tiering import Restore, Restored, Save
from support.cluster import until


async def saved(cluster):
    """Wait until every pod has saved what it was offered, and every router knows."""
    await cluster.idle()
    pods = {each.address: each.pod for each in cluster._pods if not each.stopped and each.pod.tiers}
    await until(lambda: not any(pod.tiers._saving for pod in pods.values()))
    await asyncio.gather(*(tier.refresh() for pod in pods.values() for tier in pod.tiers.local))
    await _heard(cluster)


async def empty_pools(cluster):
    """As other requests would, but leaving nothing of theirs in the tiers."""

    def evict(scheduler):
        for group in scheduler.cache.paged:
            group.allocator.free(group.alloc(group.num_available_pages))

    await saved(cluster)
    for running in cluster._pods:
        if not running.stopped:
            running.pod._send(evict)
            await running.pod.caught_up()
    await _heard(cluster)


async def _heard(cluster):
    pods = {each.address: each.pod for each in cluster._pods if not each.stopped}
    views = [view for router in cluster._routers for view in router.registry.pods if view.address in pods]
    await until(lambda: all(view.report_number == pods[view.address]._report_number for view in views))


@contextlib.contextmanager
def read_only_disk():
    """File modes don't stop root. On a real one, SQLite opens the file for reading alone."""
    connect = sqlite3.connect

    def connect_to_read(path, *arguments, **options):
        return connect(f"{path.as_uri()}?mode=ro", *arguments, uri=True, **options)

    with mock.patch.object(os, "access", return_value=False), mock.patch("sqlite3.connect", connect_to_read):
        yield


def chain(token_ids, num_groups=1, mark_period=4):
    """The keys of a save whose pages are single tokens."""
    pages = PageHashes(token_ids, 1).first(len(token_ids))
    return [
        Key(page, group, own)
        for page, own in enumerate(pages)
        for group in [*range(num_groups), MARK]
        if group != MARK or page % mark_period == 0 or own == pages[-1]
    ]


class FakeTiers:
    """Keeps what a `CheckingRunner` has in its pools, and does nothing until it is told to."""

    def __init__(self, driver):
        self.pending, self.marks, self.num_restored = [], set(), 0
        self._blocks, self._scheduler, self._places = {}, driver.scheduler, driver.runner.places
        self._cache = driver.scheduler.cache
        driver.scheduler.tiering.tiers = self

    def longest_hit(self, hashes, known, limit, peer):
        return next((length for length in range(limit, known, -1) if hashes[length - 1] in self.marks), known)

    def restore(self, restore):
        self.pending.append(restore)

    def recall(self, restore):
        assert restore in self.pending

    def save(self, save):
        self.pending.append(save)

    def finish(self, at=0, num_missing=0):
        """One that is pending. A restore stops so many pages short."""
        match work := self.pending.pop(at % len(self.pending)):
            case Save():
                self._save(work)
                self._scheduler.end_save(work)
            case Restore():
                self._scheduler.end_restore(work, Restored(self._restore(work, num_missing), tier="fake"))

    def _width(self, group):
        return self._cache.page_size if group < len(self._cache.paged) else 1

    def _save(self, save):
        for length in save.marks:
            needed = [
                (group, page_hash)
                for group in self._cache.groups
                for page_hash in save.pages[:length][-group.lookback :]
            ]
            if all(group.find(page_hash) for group, page_hash in needed):
                self.marks.add(save.pages[length - 1])
                for group, page_hash in needed:
                    own = self._places[group.number][group.find(page_hash).start :]
                    self._blocks[group.number, page_hash] = own[: self._width(group.number)].copy()

    def _restore(self, restore, num_missing):
        if restore.leader:
            return restore.num_cached
        length = max(restore.num_cached, len(restore.pages) - num_missing)
        for group, _, places in restore.regions:
            blocks = places.reshape(-1, self._width(group))
            for page, own in enumerate(blocks, len(restore.pages) - len(blocks)):
                assert (self._places[group][own] == -1).all(), "a restore would overwrite a live place"
                if page < length:
                    self._places[group][own] = self._blocks[group, restore.pages[page]]
        length = restore.num_cached if num_missing and self._cache.lookback else length
        self.num_restored += length - restore.num_cached
        return length
