"""One rank's end of every transfer. Rank 0 calls its own, and the other ranks' through their links."""

from collections.abc import Callable, Sequence
from typing import Any

from kvrelay_core.ranks import Link
from kvrelay_kernels.device import Device
from pod_engine.cache.allocator import Slots
from pod_engine.execution.stores import CacheStore, Spans


class Shard:
    def __init__(self, stores: Sequence[CacheStore], device: Device) -> None:
        self.stores = stores  # by cache group
        self.device = device

    def read(self, group: int, places: Slots, spans: Spans) -> Callable[[], bytes]:
        """Start a copy, and return the function that waits for it."""
        return self.device.download(lambda: self.stores[group].read(places, spans)) if spans else bytes

    def write(self, group: int, places: Slots, spans: Spans, data: bytes) -> None:
        if spans:
            self.device.upload(data, lambda own: self.stores[group].write(places, spans, own))

    def fence(self) -> None:
        self.device.fence()


class Shards:
    """All of a pod's. A call holds the event loop for as long as the slowest rank takes."""

    def __init__(self, own: Shard, links: Sequence[Link] = ()) -> None:
        self.own = own
        self.count = 1 + len(links)
        self._links = links

    def call(self, method: str, *arguments: object) -> list[Any]:
        return self.call_each(method, [arguments] * self.count)

    def call_others(self, method: str, *arguments: object) -> list[Any]:
        """On every rank but 0."""
        for link in self._links:
            link.send([method, arguments])
        return [link.receive() for link in self._links]

    def call_each(self, method: str, arguments: Sequence[Sequence[object]]) -> list[Any]:
        """Arguments and results are by rank."""
        for link in self._links:
            link.send([method, arguments[link.rank]])
        try:
            own = _answer(self.own, method, arguments[0])
        finally:
            others = [link.receive() for link in self._links]
        return [own, *others]


def serve_shard(shard: Shard, link: Link) -> None:
    """On any rank but 0, until the link ends."""
    shard.device.attach()
    while True:
        link.send(_answer(shard, *link.receive()))


def _answer(shard: Shard, method: str, arguments: Sequence[object]) -> object:
    result = getattr(shard, method)(*arguments)
    return result() if callable(result) else result
