"""Shows each cache group's pool as plain bytes, so that transports need know no layer, head or model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay_core.errors import SetupError
from kvrelay_kernels.kv_pool import KVPool
from pod_engine.cache.allocator import Slots
from pod_engine.cache.spec import CacheSpec, StateField
from pod_engine.models.context import ForwardContext
from pod_engine.ranks.cache_sharding import CacheSharding, Section
from pod_engine.ranks.shard_plan import own_heads

Spans = Sequence[Sequence[int]]  # each a start and a length, in the bytes of a rank's own place
COMMON = -1  # in place of a part's number, for what every rank holds


class Plane(NamedTuple):
    words: Tensor  # [rows, parts, blocks, one block] as int32
    first_part: int  # the number of its first part among those of all ranks


class CacheStore(ABC):
    """One rank's memory of one group. A place is a slot or a state, and a block is a page or a state."""

    in_pieces = False  # whether a place may be read and written a few spans at a time
    block_places = 1

    def __init__(self, sharding: CacheSharding, buffers: list[Tensor]) -> None:
        self.sharding = sharding
        self.buffers = buffers  # all of its memory

    @abstractmethod
    def read(self, places: Slots, spans: Spans) -> Tensor:
        """A copy of those spans of each place, end to end. Without `in_pieces`, they are the whole place."""

    @abstractmethod
    def write(self, places: Slots, spans: Spans, data: Tensor) -> None:
        """The inverse of `read`. The data are bytes."""

    @abstractmethod
    def planes(self) -> list[Plane]:
        """Views of its memory in place, which have the same rows on every rank of every pod."""


class KVStore(CacheStore):
    def __init__(self, pool: KVPool, num_heads: int, page_size: int, rank: int, num_ranks: int) -> None:
        shape = pool.shape
        head_bytes, count = shape.dims[3] * shape.stored_dtype.itemsize, 2 * shape.num_layers
        sections = [
            Section(index * shape.num_heads * head_bytes, head_bytes, num_heads) for index in range(count)
        ]
        entries_start = count * shape.num_heads * head_bytes
        sections.append(Section(entries_start, shape.slot_bytes - entries_start))
        super().__init__(CacheSharding(sections, num_ranks), [*pool.head_buffers, pool.entries])
        self.block_places = page_size
        self._pool = pool
        self._first_head = own_heads(num_heads, rank, num_ranks).start

    def read(self, places: Slots, spans: Spans) -> Tensor:
        return self._pool.read(places)

    def write(self, places: Slots, spans: Spans, data: Tensor) -> None:
        self._pool.write(places, data.view(self._pool.shape.stored_dtype).view(len(places), -1))

    def planes(self) -> list[Plane]:
        if (pages := self._pool.pages(self.block_places)) is None:
            raise SetupError(
                "--transfer nixl needs Triton kernels, or native ones and a --page-size of whole 16s"
            )
        planes = [Plane(each.view(torch.int32), self._first_head) for each in pages]
        if (entries := self._pool.entries).numel():
            by_page = entries.view(len(entries), 1, entries.shape[1] // self.block_places, -1)
            planes.append(Plane(by_page.view(torch.int32), COMMON))
        return planes


class StateStore(CacheStore):
    in_pieces = True

    def __init__(self, states: Tensor, fields: Sequence[StateField], rank: int, num_ranks: int) -> None:
        size = states.itemsize
        sections = [Section(start * size, width * size, num_heads) for start, width, num_heads in fields]
        super().__init__(CacheSharding(sections, num_ranks), [states])
        self._states = states
        self._fields = fields
        self._heads = [
            own_heads(field.num_heads, rank, num_ranks) if field.num_heads else range(COMMON, 0)
            for field in fields
        ]

    def read(self, places: Slots, spans: Spans) -> Tensor:
        return torch.cat(self._pieces(places, spans))

    def write(self, places: Slots, spans: Spans, data: Tensor) -> None:
        sources = torch.split(data, [length for _, length in spans])
        for piece, source in zip(self._pieces(places, spans), sources, strict=True):
            piece.copy_(source)

    def planes(self) -> list[Plane]:
        planes = []
        for field, heads in zip(self._fields, self._heads, strict=True):
            columns = self._states.narrow(1, field.start, len(heads) * field.width).view(torch.int32)
            planes.append(
                Plane(columns.view(len(columns), len(heads), -1).transpose(0, 1)[None], heads.start)
            )
        return planes

    def _pieces(self, places: Slots, spans: Spans) -> list[Tensor]:
        (state,) = places.tolist()
        row = self._states[state].view(torch.uint8)
        return [row[start : start + length] for start, length in spans]


def open_stores(cache: CacheSpec, context: ForwardContext, rank: int, num_ranks: int) -> list[CacheStore]:
    """By group."""
    stores: list[CacheStore] = [
        KVStore(pool, spec.num_heads, context.batch.page_size, rank, num_ranks)
        for pool, spec in zip(context.pools, cache.paged, strict=True)
    ]
    if cache.state_fields:
        stores.append(StateStore(context.states, cache.state_fields, rank, num_ranks))
    return stores
