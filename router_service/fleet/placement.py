"""Chooses a request's decode pod, and who computes its prompt."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity
from router_service.fleet.registry import PodView

# Pods are compared in prefill tokens. Sharing a pod with one more sequence counts as this many, so a long
# cached prefix outweighs a few streams, and a popular system prompt can't draw every request to one pod.
_TOKENS_PER_SEQUENCE = 256


@dataclass(frozen=True)
class Placement:
    decode: PodView
    prefill: PodView | None  # None has the decode pod compute the prompt
    spare: PodView | None  # takes over if the first prefill pod fails
    num_prefill: int  # for whichever pod computes it
    num_cached: int  # on either of the two
    identity: Identity | None  # the decode pod's, which it loses with its connection
    reason: str = ""


def place(
    token_ids: Sequence[int],
    decode_pods: list[PodView],
    prefill_pods: list[PodView],
    *,
    reads_cache: bool,
    local_prefill_tokens: int,
    cache_salt: str = "",
) -> Placement:
    """The pods are ready, and there is at least one decode pod."""
    prefill_pods = [pod for pod in prefill_pods if len(token_ids) < pod.max_tokens]
    size = decode_pods[0].page_size
    chain, num_readable = PageHashes(token_ids, size, cache_salt), len(token_ids) - 1 if reads_cache else 0
    hashes = [chain[page] for page in range(num_readable // size)]
    depths = {page: depth for depth, page in enumerate(hashes, 1)}
    uncached = {
        pod: len(token_ids) - size * pod.num_cached_pages(depths, hashes)
        for pod in decode_pods + prefill_pods
    }

    # Among equals, the pod that has had the fewest: then a light load still fills every pod's cache.
    def prefill_cost(pod: PodView) -> tuple[int, int]:
        return uncached[pod] + pod.backlog_tokens, pod.num_assigned

    def decode_cost(pod: PodView) -> tuple[int, int]:
        return uncached[pod] + pod.backlog_tokens + _TOKENS_PER_SEQUENCE * pod.num_sequences, pod.num_assigned

    decode = min(decode_pods, key=decode_cost)
    is_remote = uncached[decode] > local_prefill_tokens
    prefill, spare, *_ = [*heapq.nsmallest(2 * is_remote, prefill_pods, key=prefill_cost), None, None]
    num_uncached = uncached[prefill or decode]
    num_cached = len(token_ids) - min(num_uncached, uncached[decode])
    return Placement(decode, prefill, spare, num_uncached - 1, num_cached, decode.identity)
