"""What the two ends of a lease say to each other."""

from dataclasses import dataclass, replace

import xxhash

from kvrelay_core.api import TokenLogprobs
from kvrelay_core.report import Identity
from kvrelay_core.request import ChunkPolicy, Phase
from kvrelay_core.tiers import Peer


@dataclass(frozen=True)
class LeaseStart:
    request_id: str
    identity: Identity  # the decode pod's
    token_ids: tuple[int, ...]
    num_held: tuple[int, ...]  # by cache group: the first place that the decode pod lacks
    num_cached: int  # the tokens that it could go on from by itself
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    num_scored: int = 0  # the prompt's log-probabilities that it has from an earlier lease
    priority: int = 0
    batch_id: str = ""
    memory_name: str = ""  # see `Transport.memory_name`
    peer: Peer | None = None
    trace_id: str = ""
    is_timed: bool = False


@dataclass(frozen=True)
class Push:
    """Asks the prefill pod to write what it has offered, because NIXL can't read it from there.

    With no targets, it says instead that the bay whose first block is `ticket` has been fetched.
    """

    ticket: int  # the notice that follows the writes
    targets: bytes  # each decode rank's agent, and the addresses of its pools
    group: int
    source_blocks: tuple[int, ...]
    target_blocks: tuple[int, ...]


@dataclass(frozen=True)
class LeaseMessage:
    chunk_policy: ChunkPolicy
    start: LeaseStart | None = None  # on the first message
    push: Push | None = None


@dataclass(frozen=True)
class Offer:
    """In place of a frame's bytes: where the decode pod finds them."""

    sources: bytes  # each rank's NIXL agent or file in memory, and where its pools lie
    num_places: int
    blocks: tuple[
        int, ...
    ]  # the pages' numbers, or the state's. Negative ones are in a bay: see nixl/bays.py
    checksums: tuple[int, ...]  # of what all ranks have in common, and then of each part that they share out


@dataclass(frozen=True)
class Frame:
    """A cache group's places from `start` on, or else the log-probabilities of the tokens after those."""

    start: int
    group: int = 0
    offset: int = 0  # within the place, if it travels in pieces
    data: bytes = b""
    offer: Offer | None = None
    logprobs: tuple[TokenLogprobs, ...] = ()
    chunks: tuple[int, ...] = ()  # the forwards since the last frame with places
    cached_tokens: int = 0  # the prefill pod's hits so far, beyond `num_cached`
    cache_tier: str = ""  # where they came from
    phases: tuple[Phase, ...] = ()  # a frame with these has nothing else
    checksum: int = 0

    def sealed(self) -> "Frame":
        """With the checksum of all its other fields."""
        digest = xxhash.xxh3_64(repr(replace(self, data=b"", checksum=0)).encode())
        digest.update(self.data)
        return replace(self, checksum=digest.intdigest())
