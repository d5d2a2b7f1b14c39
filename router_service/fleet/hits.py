"""How much of a prompt each pod need not compute: its pool's hit, and what a cache tier adds to that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvrelay_core.tiers import PEER, Peer
from router_service.fleet.registry import PodView

# A tier costs at least this share of computing, even if it isn't measured yet. So a pool's hit wins a tie.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Hit:
    num_pooled: int  # tokens that the pod's pool has, or is computing
    num_tokens: int  # with those after them that a tier would bring
    saved_tokens: float  # the same, less as many as could be computed while the tier is read
    peer: Peer | None = None

    @property
    def num_restored(self) -> int:
        return self.num_tokens - self.num_pooled


@dataclass(frozen=True)
class _Source:
    num_pages: int
    token_ms: float
    peer: Peer | None = None


def find_hits(pods: Sequence[PodView], depths: dict[bytes, int], hashes: list[bytes]) -> dict[PodView, Hit]:
    """`depths` gives the pages up to each of the prompt's `hashes`."""
    hits, size = {}, pods[0].page_size
    for pod in pods:
        pooled = size * pod.num_cached_pages(depths, hashes, or_coming=True)
        hits[pod] = Hit(pooled, pooled, pooled)
    for pod, source in _sources([pod for pod in pods if pod.tiers], depths, hashes):
        pooled, num_tokens = hits[pod].num_pooled, size * source.num_pages
        saved = num_tokens - (num_tokens - pooled) * _share(pod, source)
        if num_tokens > pooled and saved > hits[pod].saved_tokens:
            hits[pod] = Hit(pooled, num_tokens, saved, source.peer)
    return hits


def _sources(
    pods: list[PodView], depths: dict[bytes, int], hashes: list[bytes]
) -> Iterator[tuple[PodView, _Source]]:
    """Each pod's own tiers, and the best of its peers."""
    peers = defaultdict[str, dict[PodView, _Source]](dict)  # by namespace: the most that each has to offer
    for pod in pods:
        own = list(_own_tiers(pod, depths))
        yield from ((pod, source) for source in own)
        if namespace := pod.info and pod.info.peer_namespace:
            pool = _Source(pod.num_cached_pages(depths, hashes), 0)
            peers[namespace][pod] = max([pool, *own], key=_length_then_speed)
    for offers in peers.values():
        holder, offer = max(offers.items(), key=lambda item: _length_then_speed(item[1]))
        peer = Peer(holder.address, offer.num_pages)
        for pod in offers.keys() - {holder}:
            yield pod, _Source(offer.num_pages, offer.token_ms + pod.tiers[PEER].token_ms, peer)


def _own_tiers(pod: PodView, depths: Mapping[bytes, int]) -> Iterator[_Source]:
    for tier in pod.tiers.values():
        if marked := depths.keys() & tier.marks:
            yield _Source(max(map(depths.__getitem__, marked)), tier.token_ms)


def _length_then_speed(source: _Source) -> tuple[int, float]:
    return source.num_pages, -source.token_ms


def _share(pod: PodView, source: _Source) -> float:
    """The time to read a token, as a share of that to compute it."""
    compute_ms = pod.load.prefill_token_ms
    return _LEAST_SHARE * (1 + bool(source.peer)) + (source.token_ms / compute_ms if compute_ms else 0)
