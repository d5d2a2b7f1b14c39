"""What one rank does for transfers over NIXL. No call waits for the network."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from kvrelay_core.errors import SetupError
from kvrelay_kernels.device import Device
from kvtransfer.nixl.agent import Agent
from kvtransfer.nixl.bays import NUM_BAYS
from kvtransfer.nixl.peer import Card, Peer, Way
from kvtransfer.offers import OfferingShard
from kvtransfer.planes import Planes
from pod_engine.execution.stores import CacheStore

_MAX_IDLE_PEERS, _MAX_IDLE_S = 32, 600.0  # each has a thread and some sockets
# For each rank. A CPU reads and sums a frame on the event loop, in about five milliseconds.
_HOST_FRAME_BYTES, _GPU_FRAME_BYTES = 16 << 20, 64 << 20
ABANDONED = "another transfer between the same pods has failed"

T = TypeVar("T")


@dataclass
class _Move:
    way: Way
    arguments: tuple[int, int, Sequence[int], Sequence[int]]  # for the peer's `start`
    is_done: Callable[[], bool] | None = None
    has_ended: bool = False
    failure: str | None = None


class NixlShard(OfferingShard):
    """A move is known by a ticket. Once `end` has returned, it writes nothing more into this rank's pools."""

    def __init__(self, stores: Sequence[CacheStore], device: Device, rank: int, *, offers: bool) -> None:
        super().__init__(stores, device)
        self._frame_blocks = [1] * len(stores)
        self._bays: dict[int, Planes] = {}  # of the groups whose frames have several blocks
        areas = [{"pool": planes.outline()} for planes in self._planes]
        frame_bytes = _GPU_FRAME_BYTES if device.is_gpu else _HOST_FRAME_BYTES
        for group, (store, planes) in enumerate(zip(stores, self._planes, strict=True)):
            if not store.in_pieces:
                count = self._frame_blocks[group] = min(
                    max(1, frame_bytes // planes.block_bytes), planes.tensors[0].shape[2]
                )
                self._bays[group] = planes.like(NUM_BAYS * count, device)
                areas[group]["bays"] = self._bays[group].outline(from_end=True)
        self._outlines: Card = {"groups": areas, "gpu": device.torch.index}
        self._rank = rank
        self._peers: dict[Way, Peer] = {}  # least recently used first
        self._moves: dict[int, _Move] = {}
        device.wait()  # for the bays to be zeroed, or that could overwrite their first frame
        try:  # on a decode pod, this only shows that NIXL works
            self._agent = self._new_agent(has_thread=offers, only_tcp=False)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"NIXL could not start ({error}). Check the UCX_* variables") from None
        if not offers:
            self._agent.close()

    def card(self) -> Card:
        """A prefill rank's, for those who read from it."""
        return self._outlines | {"agent": self._agent.metadata().hex()}

    def sizes(self) -> list[tuple[int, int]]:
        """By group: the blocks that fit a frame or a bay, and the copies that a stretch of blocks takes."""
        return [
            (count, planes.num_strands)
            for count, planes in zip(self._frame_blocks, self._planes, strict=True)
        ]

    def gather(self, group: int, blocks: Sequence[int], bay_start: int) -> None:
        """Copy these blocks into the bay that starts there."""
        self._copy(group, blocks, bay_start, lambda pool, index, bay: bay.copy_(pool.index_select(2, index)))

    def scatter(self, group: int, blocks: Sequence[int], bay_start: int) -> None:
        """The inverse of `gather`."""
        self._copy(group, blocks, bay_start, lambda pool, index, bay: pool.index_copy_(2, index, bay))

    def begin(self, ticket: int, given: Sequence[Any], *arguments: Any) -> None:
        way = Way(*given)
        self._moves[ticket] = _Move(way, arguments)
        is_push = way.action != "read"
        new_agent = partial(self._new_agent, has_thread=is_push, only_tcp=is_push)
        known = self._peers.pop(way, None)
        self._peers[way] = known or Peer(way, self._rank, self._outlines, new_agent)
        self._peers[way].used_at = now = time.monotonic()
        in_use = {move.way for move in self._moves.values()}
        for num_later, old in enumerate([each for each in reversed(self._peers) if each not in in_use]):
            if num_later >= _MAX_IDLE_PEERS or now - self._peers[old].used_at > _MAX_IDLE_S:
                self._peers.pop(old).close()

    def target(self, ticket: int) -> Card | str | None:
        """This rank's card for a move that it receives, or a failure, or None while it is not ready."""
        return self._advance(ticket, lambda _, agent: self._outlines | {"agent": agent.metadata().hex()})

    def poll(self, ticket: int) -> bool | str | None:
        """True once it has ended well, or a failure, or None."""

        def check(move: _Move, _: Agent) -> bool | None:
            move.is_done = move.is_done or self._peers[move.way].start(*move.arguments)
            move.has_ended = move.is_done()
            return move.has_ended or None

        return True if self._moves[ticket].has_ended else self._advance(ticket, check)

    def end(self, ticket: int) -> None:
        """If it is still on its way, all moves with its peer fail with it."""
        move = self._moves.pop(ticket)
        if not move.has_ended and not move.failure:
            self._disconnect(move.way, ABANDONED)

    def _copy(
        self,
        group: int,
        blocks: Sequence[int],
        bay_start: int,
        copy: Callable[[Tensor, Tensor, Tensor], object],
    ) -> None:
        """Beside the model's work. It has ended when this returns, since NIXL knows nothing of streams."""

        def copy_planes() -> Tensor:
            index = self.device.send(np.array(blocks, np.int64))
            for pool, bays in zip(self._planes[group].tensors, self._bays[group].tensors, strict=True):
                copy(pool, index, bays.narrow(2, bay_start, len(blocks)))
            return index

        self.device.download(copy_planes)()

    def _advance(self, ticket: int, step: Callable[[_Move, Agent], T | None]) -> T | str | None:
        move = self._moves[ticket]
        try:
            if not move.failure and (agent := self._peers[move.way].agent):
                return step(move, agent)
        except Exception as error:
            self._disconnect(move.way, f"NIXL failed ({error})")
        return move.failure

    def _disconnect(self, way: Way, failure: str) -> None:
        self._peers.pop(way).close()
        for move in self._moves.values():
            if move.way == way and not move.has_ended:
                move.failure = move.failure or failure

    def _new_agent(self, *, has_thread: bool, only_tcp: bool) -> Agent:
        self.device.attach()
        pools = [buffer for store in self.stores for buffer in store.buffers]
        pools += [words for bays in self._bays.values() for words in bays.tensors]
        return Agent(pools, has_thread=has_thread, only_tcp=only_tcp)
