"""A layer's place in a cache group that keeps plain vectors, which every rank holds whole."""

from dataclasses import dataclass

from kvrelay_kernels.interface import Entries
from pod_engine.cache.spec import CacheLayer, KVSpec
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext


@dataclass(frozen=True)
class EntryCache:
    place: CacheLayer
    dim: int
    ratio: int

    @classmethod
    def add(cls, build: LayerBuilder, dim: int, *, ratio: int = 1, window: int | None = None) -> "EntryCache":
        """An entry for every `ratio` tokens."""
        return cls(build.cache.add_kv(KVSpec(0, 0, window, dim, ratio)), dim, ratio)

    def entries(self, context: ForwardContext) -> Entries:
        group, layer = self.place
        return Entries(
            context.pools[group].entries[layer], context.batch.of_group(group), self.dim, self.ratio
        )
