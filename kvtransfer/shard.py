"""One rank's end of every transfer. Rank 0 calls its own, and the other ranks' through their links."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvrelay_core.ranks import Link
from pod_engine.cache.allocator import Slots
from pod_engine.models.parts import ForwardContext

Spans = Sequence[Sequence[int]]  # each a start and a length, in bytes


class Shard:
    """A read starts a copy, and returns the function that waits for it."""

    def __init__(self, memory: ForwardContext) -> None:
        self.memory = memory

    def read_pages(self, slots: Slots) -> Callable[[], bytes]:
        return self.memory.device.download(lambda: self.memory.pool.read(slots))

    def write_pages(self, slots: Slots, data: bytes) -> None:
        pool = self.memory.pool
        self.memory.device.upload(
            data, lambda own: pool.write(slots, own.view(pool.shape.dtype).view(len(slots), -1))
        )

    def read_state(self, state: int, spans: Spans) -> Callable[[], bytes]:
        return self.memory.device.download(lambda: torch.cat(self._pieces(state, spans))) if spans else bytes

    def write_state(self, state: int, spans: Spans, data: bytes) -> None:
        def scatter(own: Tensor) -> None:
            sources = torch.split(own, [length for _, length in spans])
            for piece, source in zip(self._pieces(state, spans), sources, strict=True):
                piece.copy_(source)

        if spans:
            self.memory.device.upload(data, scatter)

    def fence(self) -> None:
        self.memory.device.fence()

    def _pieces(self, state: int, spans: Spans) -> list[Tensor]:
        row = self.memory.states[state].view(torch.uint8)
        return [row[start : start + length] for start, length in spans]


class Shards:
    """All of a pod's. A call holds the event loop for as long as the slowest rank takes."""

    def __init__(self, own: Shard, links: Sequence[Link] = ()) -> None:
        self.own = own
        self.count = 1 + len(links)
        self._links = links

    def call(self, method: str, *arguments: object) -> list[Any]:
        return self.call_each(method, [arguments] * self.count)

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
    shard.memory.device.attach()
    while True:
        link.send(_answer(shard, *link.receive()))


def _answer(shard: Shard, method: str, arguments: Sequence[object]) -> object:
    result = getattr(shard, method)(*arguments)
    return result() if callable(result) else result
