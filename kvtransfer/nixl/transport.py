"""Offers pages on a prefill pod. On a decode pod, has every rank read its part, and checks what came."""

import asyncio
import functools
import itertools
import json
from collections.abc import Iterator, Sequence

from kvtransfer.messages import Frame, Offer
from kvtransfer.nixl.planes import COMMON, Kind
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.ranks.spread import Spread

# For each rank. A CPU reads and sums a frame on the event loop, in about two milliseconds.
_HOST_FRAME_BYTES, _GPU_FRAME_BYTES = 8 << 20, 64 << 20
_POLL_S = 0.001
# Polls are counted, not seconds, so that a pod that was frozen blames no peer.
_MAX_IDLE_POLLS = 5000


class NixlTransport(Transport):
    lends_pages = True

    def __init__(self, shards: Shards, spread: Spread) -> None:
        super().__init__(shards, spread)
        memory = shards.own.memory
        self._page_size = memory.batch.page_size
        frame_bytes = shards.count * (_GPU_FRAME_BYTES if memory.device.is_gpu else _HOST_FRAME_BYTES)
        self._frame_tokens = max(1, frame_bytes // (self.slot_bytes * self._page_size)) * self._page_size
        self._tickets = itertools.count()
        self._idle_polls: dict[int, tuple[bytes, int]] = {}  # by ticket, with the sources that it reads

    def frames(self, start: int, slots: Slots, state: int) -> Iterator[Frame]:
        for at in range(0, len(slots), self._frame_tokens):
            own = slots[at : at + self._frame_tokens]
            yield Frame(start + at, offer=self._offer("pages", self._pages(own), len(own)))
        if state:
            yield Frame(start + len(slots), offer=self._offer("state", [state], 0))

    def measure(self, frame: Frame) -> tuple[int, int]:
        offer = frame.offer or Offer(b"", 0, (), ())
        num_places = -(-offer.num_tokens // self._page_size) if offer.num_tokens else 1
        if (
            offer.num_tokens < 0
            or len(offer.places) != num_places
            or (offer.num_tokens and frame.start % self._page_size)
        ):
            raise TransferError(f"the frame for position {frame.start} does not offer whole pages")
        return offer.num_tokens, 0 if offer.num_tokens else self.state_bytes

    async def store(self, frame: Frame, slots: Slots, state: int, offset: int) -> None:
        """A partial page comes whole. Nothing reads its other slots before it has written them."""
        assert frame.offer
        ticket, offer = next(self._tickets), frame.offer
        kind, ours = ("pages", self._pages(slots)) if offer.num_tokens else ("state", [state])
        self._shards.call("begin", ticket, offer.sources, kind, offer.places, ours)
        try:
            checksums = await self._wait(ticket, offer.sources)
        finally:
            del self._idle_polls[ticket]
            self._shards.call("end", ticket, "another read from the same pod has failed")
        expected = dict(enumerate(offer.checksums, COMMON))
        if any(expected.get(head) != checksum for head, checksum in checksums):
            raise TransferError(f"what was read for position {frame.start} is damaged: its checksum differs")

    async def _wait(self, ticket: int, sources: bytes) -> list[tuple[int, int]]:
        """A read may queue behind others on a slow link. It is stuck only if none of them ends."""
        self._idle_polls[ticket], checksums, num_left = (
            (sources, 0),
            list[tuple[int, int]](),
            self._shards.count,
        )
        while (num_polls := self._idle_polls[ticket][1]) < _MAX_IDLE_POLLS:
            self._idle_polls[ticket] = sources, num_polls + 1
            for outcome in self._shards.call("poll", ticket):
                if isinstance(outcome, str):
                    raise TransferError(outcome)
                checksums += outcome or []
                num_left -= outcome is not None
            if not num_left:
                self._idle_polls |= {
                    other: (own, 0) for other, (own, _) in self._idle_polls.items() if own == sources
                }
                return checksums
            await asyncio.sleep(_POLL_S)
        raise TransferError(f"NIXL has read nothing from it for {_MAX_IDLE_POLLS * _POLL_S:g} s")

    @functools.cached_property
    def _sources(self) -> bytes:
        return json.dumps(self._shards.call("source"), separators=(",", ":")).encode()

    def _offer(self, kind: Kind, places: Sequence[int], num_tokens: int) -> Offer:
        by_head = {COMMON: 0} | dict(itertools.chain(*self._shards.call("checksums", kind, places)))
        return Offer(
            self._sources, num_tokens, tuple(places), tuple(by_head[head] for head in sorted(by_head))
        )

    def _pages(self, slots: Slots) -> list[int]:
        return [slot // self._page_size for slot in slots[:: self._page_size].tolist()]
