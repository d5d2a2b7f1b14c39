"""What transports have in common whose frames say where blocks lie, in place of carrying their bytes."""

import itertools
from collections.abc import Iterator, Sequence

from kvrelay_kernels.device import Device
from kvtransfer.messages import Frame, Offer
from kvtransfer.planes import Planes
from kvtransfer.shard import Shard
from kvtransfer.transport import TransferError, Transport
from pod_engine.cache.allocator import Slots
from pod_engine.execution.stores import COMMON, CacheStore


class OfferingShard(Shard):
    def __init__(self, stores: Sequence[CacheStore], device: Device) -> None:
        super().__init__(stores, device)
        self._planes = [Planes(store.planes()) for store in stores]

    def checksums(self, group: int, blocks: Sequence[int]) -> list[tuple[int, int]]:
        planes = self._planes[group]
        return planes.checksums(self.device.download(lambda: planes.sums(blocks))(), len(blocks))


class OfferingTransport(Transport):
    """A partial page comes whole. Nothing reads its other slots before it has written them."""

    loan_s = 60.0

    def measure(self, frame: Frame) -> int:
        offer, size = frame.offer or Offer(b"", 0, (), ()), self.stores[frame.group].block_places
        if not 0 < len(offer.blocks) == -(-offer.num_places // size) or frame.start % size:
            raise TransferError(f"the frame for position {frame.start} does not offer whole pages")
        return offer.num_places * self.place_bytes[frame.group]

    def _offer(self, sources: bytes, group: int, places: Slots) -> Offer:
        blocks = self._blocks(group, places)
        checksums = {COMMON: 0} | dict(self._checksums(group, blocks))
        return Offer(
            sources, len(places), tuple(blocks), tuple(checksums[part] for part in sorted(checksums))
        )

    def _check(self, frame: Frame, offer: Offer, blocks: Sequence[int]) -> None:
        """Once what it offers has been written to these blocks."""
        expected = dict(enumerate(offer.checksums, COMMON))
        if any(expected.get(part) != checksum for part, checksum in self._checksums(frame.group, blocks)):
            raise TransferError(f"what came for position {frame.start} is damaged: its checksum differs")

    def _checksums(self, group: int, blocks: Sequence[int]) -> Iterator[tuple[int, int]]:
        return itertools.chain(*self.shards.call("checksums", group, blocks))

    def _blocks(self, group: int, places: Slots) -> list[int]:
        size = self.stores[group].block_places
        return [place // size for place in places[::size].tolist()]
