"""What one rank does for transfers over NIXL. No call waits for the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay_core.errors import SetupError
from kvtransfer.nixl.agent import Agent
from kvtransfer.nixl.peer import Peer
from kvtransfer.nixl.planes import Kind, planes_of
from kvtransfer.shard import Shard
from pod_engine.models.parts import Memory
from pod_engine.ranks.spread import Spread

_MAX_IDLE_PEERS = 32


@dataclass
class _Read:
    sources: bytes
    kind: Kind
    theirs: Sequence[int]
    ours: Sequence[int]
    handles: list[int] | None = None  # until its peer is ready
    failure: str | None = None


class NixlShard(Shard):
    """A read is known by a ticket. Its writes have ended once `poll` gives checksums or a failure."""

    def __init__(self, memory: Memory, spread: Spread, rank: int, *, answers: bool) -> None:
        super().__init__(memory)
        self._planes = planes_of(memory, spread, rank)
        self._rank = rank
        self._peers: dict[bytes, Peer] = {}  # by their sources, least recently used first
        self._reads: dict[int, _Read] = {}
        try:  # on a decode pod, this only shows that NIXL works
            self._agent = self._new_agent(answers=answers)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"NIXL could not start ({error}). Check the UCX_* variables") from None
        if not answers:
            self._agent.close()

    def source(self) -> dict[str, Any]:
        """All that a decode pod needs to read from this rank."""
        outlines = {str(kind): planes.outline() for kind, planes in self._planes.items()}
        return {"agent": self._agent.metadata().hex(), "gpu": self.memory.device.torch.index, **outlines}

    def checksums(self, kind: Kind, places: Sequence[int]) -> list[tuple[int, int]]:
        planes = self._planes[kind]
        return planes.checksums(self.memory.device.download(lambda: planes.sums(places))(), len(places))

    def begin(
        self, ticket: int, sources: bytes, kind: Kind, theirs: Sequence[int], ours: Sequence[int]
    ) -> None:
        self._reads[ticket] = _Read(sources, kind, theirs, ours)
        known = self._peers.pop(sources, None)
        self._peers[sources] = known or Peer(sources, self._planes, self._rank, self._new_agent)
        in_use = {read.sources for read in self._reads.values()}
        for old in [each for each in self._peers if each not in in_use][:-_MAX_IDLE_PEERS]:
            self._peers.pop(old).close()

    def poll(self, ticket: int) -> list[tuple[int, int]] | str | None:
        """None while it is on its way."""
        read = self._reads[ticket]
        if not read.failure and read.handles != [] and (peer := self._peers[read.sources]).is_ready:
            try:
                if read.handles is None:
                    read.handles = peer.read(read.kind, read.theirs, read.ours)
                read.handles = [handle for handle in read.handles if not peer.is_done(handle)]
            except Exception as error:
                self._disconnect(read.sources, f"NIXL failed ({error})")
            if read.handles == []:
                return self.checksums(read.kind, read.ours)
        return read.failure

    def end(self, ticket: int, failure: str) -> None:
        """If it is still on its way, all reads from its peer fail with it."""
        read = self._reads.pop(ticket)
        if read.handles != [] and not read.failure:
            self._disconnect(read.sources, failure)

    def _disconnect(self, sources: bytes, failure: str) -> None:
        self._peers.pop(sources).close()
        for read in self._reads.values():
            if read.sources == sources and read.handles != []:
                read.failure = read.failure or failure

    def _new_agent(self, *, answers: bool = False) -> Agent:
        memory = self.memory
        memory.device.attach()
        return Agent([memory.pool.storage, memory.pool.index_keys, memory.states], answers=answers)
