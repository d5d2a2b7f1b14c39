"""--peer-cache: the tier that is other pods' pools and tiers, read over the channels that transfers use."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import grpc

from kvrelay_core import rpc
from kvrelay_core.tiers import PEER, FetchRequest, Key, Peer, Piece
from kvrelay_core.wire import to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.receiver import Channels
from kvtransfer.tiers.blocks import Block, Blocks
from kvtransfer.tiers.store import TierError
from kvtransfer.tiers.tier import Tier
from pod_engine.serving.pod import Pod

_PIECE_BYTES = 1 << 20  # as a transfer's frames, so that none holds up a stream's tokens


class PeerTier(Tier):
    def __init__(self, pod: Pod, blocks: Blocks, channels: Channels) -> None:
        super().__init__(PEER, pod, blocks)
        self._channels = channels

    async def _fetch(self, keys: Sequence[Key], peer: Peer | None) -> dict[Key, Block]:
        assert peer
        request = to_proto(pod_pb2.FetchRequest, FetchRequest(self._blocks.namespace, tuple(keys)))
        pieces = defaultdict[int, list[pod_pb2.Piece]](list)
        try:
            async with self._channels.borrow(
                peer.address, lambda channel: pod_pb2_grpc.PodStub(channel).Fetch
            ) as fetch:
                async for piece in fetch(request):
                    if piece is not None:  # gRPC gives None for garbage
                        pieces[piece.index].append(piece)
        except grpc.aio.AioRpcError as error:
            raise TierError(f"{peer.address}: {rpc.describe(error)}") from None
        found = {
            key: Block(b"".join(piece.data for piece in own), own[0].checksum)
            for index, key in enumerate(keys)
            if (own := pieces.get(index))
        }
        if not all(self._blocks.is_intact(key, block) for key, block in found.items()):
            raise TierError(f"a block from {peer.address} is damaged: its checksum differs")
        return found


def cut(index: int, block: Block) -> Iterator[Piece]:
    for at in range(0, len(block.data), _PIECE_BYTES):
        yield Piece(index, block.data[at : at + _PIECE_BYTES], block.checksum)
