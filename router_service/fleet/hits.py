"""How much of a prompt each pod need not compute: its pool's hit, and what a cache tier adds to that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvrelay_core.tiers import PEER, Peer
from router_service.fleet.registry import PodView

# A tier costs at least this share of computing, even if it isn't measured yet. So a pool's hit wins a tie.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Hit:
    num_pooled: int  # tokens that the pod's pool has, or is computing
    num_restored: int = 0  # and those after them that a tier would bring
    share: float = 0.0  # the time that this takes, as a share of computing them
    peer: Peer | None = None

    @property
    def num_tokens(self) -> int:
        return self.num_pooled + self.num_restored

    @property
    def saved_tokens(self) -> float:
        return self.num_pooled + self.num_restored * (1 - self.share)


@dataclass(frozen=True)
class _Source:
    num_pages: int
    token_ms: float
    peer: Peer | None = None


def find_hits(pods: Sequence[PodView], depths: dict[bytes, int], hashes: list[bytes]) -> dict[PodView, Hit]:
    """`depths` gives the pages up to each of the prompt's `hashes`."""
    own = {pod: list(_own_tiers(pod, depths)) for pod in pods}
    offers: dict[str, _Source] = {}  # the best for each namespace
    for pod in pods:
        if namespace := pod.info and pod.info.peer_namespace:
            sources = [_Source(pod.num_cached_pages(depths, hashes), 0), *own[pod]]
            offer = max(sources, key=_length_then_speed)
            offer = _Source(offer.num_pages, offer.token_ms, Peer(pod.address, offer.num_pages))
            offers[namespace] = max(offers.get(namespace, offer), offer, key=_length_then_speed)

    def hit_of(pod: PodView) -> Hit:
        pooled, sources = pod.num_cached_pages(depths, hashes, or_coming=True), own[pod]
        offer = offers.get(pod.info.peer_namespace) if pod.info else None
        if offer and offer.peer and offer.peer.address != pod.address:
            sources = [
                *sources,
                _Source(offer.num_pages, offer.token_ms + pod.tiers[PEER].token_ms, offer.peer),
            ]
        hits = (
            Hit(
                pooled * pod.page_size,
                (each.num_pages - pooled) * pod.page_size,
                _share(pod, each),
                each.peer,
            )
            for each in sources
            if each.num_pages > pooled
        )
        return max([Hit(pooled * pod.page_size), *hits], key=lambda hit: hit.saved_tokens)

    return {pod: hit_of(pod) for pod in pods}


def _own_tiers(pod: PodView, depths: Mapping[bytes, int]) -> Iterator[_Source]:
    for tier in pod.tiers.values():
        if marked := depths.keys() & tier.marks:
            yield _Source(max(map(depths.__getitem__, marked)), tier.token_ms)


def _length_then_speed(source: _Source) -> tuple[int, float]:
    return source.num_pages, -source.token_ms


def _share(pod: PodView, source: _Source) -> float:
    compute_ms = pod.load.prefill_token_ms
    return _LEAST_SHARE * (1 + bool(source.peer)) + (source.token_ms / compute_ms if compute_ms else 0)
