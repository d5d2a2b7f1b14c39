"""What the two ends of a lease say to each other."""

from dataclasses import dataclass, replace

import xxhash

from kvrelay_core.api import TokenLogprobs
from kvrelay_core.report import Identity
from kvrelay_core.request import ChunkPolicy


@dataclass(frozen=True)
class LeaseStart:
    request_id: str
    identity: Identity  # the decode pod's
    token_ids: tuple[int, ...]
    num_held: int  # tokens whose pages the decode pod already has, which are not sent
    num_cached: int  # those of them that it could go on from: for a hybrid model, up to a snapshot
    prompt_logprobs: int | None = None
    cache_salt: str = ""


@dataclass(frozen=True)
class Push:
    """Asks the prefill pod to write what it has offered, because NIXL can't read it from there.

    With no targets, it says instead that the bay whose first place is `ticket` has been fetched.
    """

    ticket: int  # the notice that follows the writes
    targets: bytes  # each decode rank's agent, and the addresses of its pools
    is_state: bool
    source_places: tuple[int, ...]
    target_places: tuple[int, ...]


@dataclass(frozen=True)
class LeaseMessage:
    chunk_policy: ChunkPolicy
    start: LeaseStart | None = None  # on the first message
    push: Push | None = None


@dataclass(frozen=True)
class Offer:
    """In place of a frame's bytes: where NIXL finds them. With no tokens, it is of the whole state."""

    sources: bytes  # each rank's agent, and the addresses of its pools
    num_tokens: int
    places: tuple[
        int, ...
    ]  # the pages' numbers, or the state's. Negative ones are in a bay: see nixl/bays.py
    checksums: tuple[int, ...]  # of what all heads have in common, and then of each head


@dataclass(frozen=True)
class Frame:
    """Keys and values for the positions from `start`."""

    start: int
    kv: bytes = b""  # [tokens, one slot]
    logprobs: tuple[TokenLogprobs, ...] = ()  # if asked for: of the token after each of these positions
    chunks: tuple[int, ...] = ()  # the forwards since the last frame
    cached_tokens: int = 0  # the prefill pod's hits so far, beyond `num_cached`
    state: bytes = b""  # after all pages: the next piece of a hybrid model's recurrent state
    offer: Offer | None = None
    checksum: int = 0

    def sealed(self) -> "Frame":
        """With the checksum of all its other fields."""
        digest = xxhash.xxh3_64(
            repr(
                (self.start, self.logprobs, self.chunks, self.cached_tokens, len(self.kv), self.offer)
            ).encode()
        )
        digest.update(self.kv)
        digest.update(self.state)
        return replace(self, checksum=digest.intdigest())
