"""What one rank does for transfers over NIXL. No call waits for the network."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from kvrelay_core.errors import SetupError
from kvtransfer.nixl.agent import Agent
from kvtransfer.nixl.bays import NUM_BAYS
from kvtransfer.nixl.peer import Card, Peer, Way
from kvtransfer.nixl.planes import Kind, planes_of
from kvtransfer.shard import Shard
from pod_engine.models.parts import ForwardContext
from pod_engine.ranks.spread import Spread

_MAX_IDLE_PEERS, _MAX_IDLE_S = 32, 600.0  # each has a thread and some sockets
# For each rank. A CPU reads and sums a frame on the event loop, in about five milliseconds.
_HOST_FRAME_BYTES, _GPU_FRAME_BYTES = 16 << 20, 64 << 20
ABANDONED = "another transfer between the same pods has failed"

T = TypeVar("T")


@dataclass
class _Move:
    way: Way
    arguments: tuple[int, Kind, Sequence[int], Sequence[int]]  # for the peer's `start`
    is_done: Callable[[], bool] | None = None
    has_ended: bool = False
    failure: str | None = None


class NixlShard(Shard):
    """A move is known by a ticket. Once `end` has returned, it writes nothing more into this rank's pools."""

    def __init__(self, memory: ForwardContext, spread: Spread, rank: int, *, offers: bool) -> None:
        super().__init__(memory)
        self._planes = planes_of(memory, spread, rank)
        self._outlines: Card = {str(kind): planes.outline() for kind, planes in self._planes.items()}
        pages, frame_bytes = (
            self._planes["pages"],
            _GPU_FRAME_BYTES if memory.device.is_gpu else _HOST_FRAME_BYTES,
        )
        page_bytes = memory.pool.shape.slot_bytes * memory.batch.page_size
        self._frame_pages = min(max(1, frame_bytes // page_bytes), pages.tensors[0].shape[2])
        self._bays = pages.like(NUM_BAYS * self._frame_pages, memory.device)
        self._outlines["bays"] = self._bays.outline(from_end=True)
        self._outlines["gpu"] = memory.device.torch.index
        self._rank = rank
        self._peers: dict[Way, Peer] = {}  # least recently used first
        self._moves: dict[int, _Move] = {}
        memory.device.wait()  # for the bays to be zeroed, or that could overwrite their first frame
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

    def sizes(self) -> tuple[int, int]:
        """The pages that fit a frame or a bay, and the copies that a stretch of pages takes."""
        return self._frame_pages, sum(each.shape[0] * each.shape[1] for each in self._bays.tensors)

    def gather(self, pages: Sequence[int], first_place: int) -> None:
        """Copy these pages into the bay that starts there."""
        self._copy(pages, first_place, lambda pool, index, bay: bay.copy_(pool.index_select(2, index)))

    def scatter(self, pages: Sequence[int], first_place: int) -> None:
        """The inverse of `gather`."""
        self._copy(pages, first_place, lambda pool, index, bay: pool.index_copy_(2, index, bay))

    def checksums(self, kind: Kind, places: Sequence[int]) -> list[tuple[int, int]]:
        planes = self._planes[kind]
        return planes.checksums(self.memory.device.download(lambda: planes.sums(places))(), len(places))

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
        self, pages: Sequence[int], first_place: int, copy: Callable[[Tensor, Tensor, Tensor], object]
    ) -> None:
        """Beside the model's work. It has ended when this returns, since NIXL knows nothing of streams."""

        def copy_planes() -> Tensor:
            index = self.memory.device.send(np.array(pages, np.int64))
            for pool, bays in zip(self._planes["pages"].tensors, self._bays.tensors, strict=True):
                copy(pool, index, bays.narrow(2, first_place, len(pages)))
            return index

        self.memory.device.download(copy_planes)()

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
        memory = self.memory
        memory.device.attach()
        pools = [memory.pool.storage, memory.pool.index_keys, memory.states, *self._bays.tensors]
        return Agent(pools, has_thread=has_thread, only_tcp=only_tcp)
