"""The blocks of one pod's model: their sizes and checksums, and their way into and out of the pool."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from kvrelay_core.tiers import MARK, Key
from kvtransfer.inline import InlineTransport
from pod_engine.cache.group import Region
from pod_engine.cache.manager import CacheManager
from pod_engine.scheduler.tiering import Restore, Save

BATCH_BYTES = 4 << 20
BATCH_BLOCKS = 64
_USUAL_PREFIX_TOKENS = 2048


class Block(NamedTuple):
    data: bytes  # as a transfer carries it, which is the same on every back end and at any number of ranks
    checksum: bytes


class Blocks:
    """For the event loop, which it holds for one frame at a time, as a transfer does."""

    def __init__(self, cache: CacheManager, transport: InlineTransport, namespace: str) -> None:
        """`namespace` is a hash of all that changes a block's bits, other than its tokens and their salt."""
        self.namespace = namespace
        self.page_size = cache.page_size
        self.needs_whole_prefix = bool(cache.lookback)  # or else any start of one is of use
        self._groups = cache.groups
        self._transport = transport
        self._num_places = [store.block_places for store in transport.stores]
        # A window or a state is read once however long the prefix is, so this is for one of a usual length.
        self.token_bytes = (
            self.prefix_bytes(-(-_USUAL_PREFIX_TOKENS // self.page_size)) / _USUAL_PREFIX_TOKENS
        )

    def size(self, group: int) -> int:
        return 0 if group == MARK else self._num_places[group] * self._transport.place_bytes[group]

    def prefix_bytes(self, num_pages: int) -> int:
        """What it takes to go on so many pages further."""
        return sum(
            self.size(each.number) * min(num_pages, each.lookback or num_pages) for each in self._groups
        )

    def is_block(self, key: Key) -> bool:
        return key.group < len(self._groups)

    def may_lag(self, key: Key) -> bool:
        """A mark doesn't promise such a block."""
        return self.is_block(key) and self._groups[key.group].may_lag

    def seal(self, key: Key, data: bytes) -> Block:
        """The checksum covers the name too, so that a block under another's name is damaged."""
        digest = xxhash.xxh3_128(f"{self.namespace} {key.group} {key.page_hash.hex()}".encode())
        digest.update(data)
        return Block(data, digest.digest())

    def is_intact(self, key: Key, block: Block) -> bool:
        return (
            len(block.data) == self.size(key.group) and self.seal(key, block.data).checksum == block.checksum
        )

    def batches(self, keys: Iterable[Key], max_bytes: int = BATCH_BYTES) -> Iterator[list[Key]]:
        batch, num_bytes = list[Key](), 0
        for key in keys:
            if batch and (len(batch) == BATCH_BLOCKS or num_bytes + self.size(key.group) > max_bytes):
                yield batch
                batch, num_bytes = [], 0
            batch.append(key)
            num_bytes += self.size(key.group)
        if batch:
            yield batch

    def keys_of(self, save: Save) -> list[Key]:
        """Its marks and the blocks that they need, in order."""
        places = {(length - 1, MARK) for length in save.marks}
        for group in self._groups:
            for length in save.marks if group.lookback else [len(save.pages)]:
                pages = range(max(0, length - (group.lookback or length)), length)
                places.update((page, group.number) for page in pages)
        return [Key(page, group, save.pages[page]) for page, group in sorted(places)]

    def targets_of(self, restore: Restore) -> dict[Key, Region]:
        """The blocks that it lacks, in order, and where each belongs. Regions end with the last page."""
        targets = {}
        for group, _, places in restore.regions:
            blocks = places.reshape(-1, self._num_places[group])
            for page, own in enumerate(blocks, len(restore.pages) - len(blocks)):
                targets[Key(page, group, restore.pages[page])] = Region(group, 0, own)
        return dict(sorted(targets.items()))

    async def read(self, keys: Sequence[Key]) -> dict[Key, bytes]:
        """Those that the prefix cache has. It locks none, and leaves out any that is evicted meanwhile."""
        found = {}
        for key in keys:
            if cached := (group := self._groups[key.group]).find(key.page_hash):
                places = cached.start + np.arange(self._num_places[key.group], dtype=np.int32)
                pieces = []
                for frame in self._transport.frames([Region(key.group, 0, places)], None):
                    pieces.append(frame.data)
                    await asyncio.sleep(0)
                if group.find(key.page_hash) is cached:
                    found[key] = b"".join(pieces)
        return found

    async def write(self, region: Region, data: bytes) -> None:
        for _ in self._transport.write_in_steps(region, data):
            await asyncio.sleep(0)

    def fence(self) -> None:
        self._transport.fence()
