"""Chooses a request's decode pod, and who computes its prompt. Its work grows only with the pods."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity
from kvrelay_core.settings import RouterSettings
from kvrelay_core.tiers import Peer
from router_service.fleet.chunk_policy import CONTENDED_CHUNK, IDLE_CHUNK
from router_service.fleet.cost import (
    SHORT_PROMPT_TOKENS,
    Candidate,
    Prediction,
    predict_local,
    predict_remote,
)
from router_service.fleet.hits import Hit, find_hits
from router_service.fleet.registry import PodView

# Pods of one role are compared in prefill tokens. Sharing a pod with one more sequence counts as this many,
# so a long cached prefix outweighs a few streams, and a popular system prompt can't draw every request.
_TOKENS_PER_SEQUENCE = 256
# Two ways are close if they differ by less than this time, plus this share of the prompt's own work.
_CLOSE_MS = 50
_CLOSE_SHARE = 0.25
# A stream that begins during a burst waits for its chunks, so a decode pod takes no more than this of one.
_MAX_BURST_TOKENS = 8192


@dataclass(frozen=True)
class Placement:
    decode: PodView
    prefill: PodView | None  # None has the decode pod compute the prompt
    spare: PodView | None  # takes over if the first prefill pod fails
    num_prefill: int  # for whichever pod computes it
    num_cached: int  # on either of the two
    identity: Identity | None  # the decode pod's, which it loses with its connection
    reason: str = ""
    pages: Sequence[bytes] = ()  # the hashes of the prompt's pages that a cache could serve
    peer: Peer | None = None  # for the pod that computes the prompt
    decode_reason: str = ""  # why that pod, among those of its role
    prefill_reason: str = ""

    def explain(self) -> str:
        way = "goes to a prefill pod" if self.prefill else "stays on the decode pod"
        prefill = f" The prefill pod {self.prefill.address} {self.prefill_reason}." if self.prefill else ""
        decode = f" The decode pod {self.decode.address} {self.decode_reason}."
        return f"The prompt {way}: {self.reason}.{prefill}{decode}"


def place(
    token_ids: Sequence[int],
    decode_pods: list[PodView],
    prefill_pods: list[PodView],
    settings: RouterSettings,
    *,
    reads_cache: bool,
    cache_salt: str = "",
) -> Placement:
    """The pods are ready, and there is at least one decode pod."""
    prefill_pods = [pod for pod in prefill_pods if len(token_ids) <= pod.max_tokens]
    size = decode_pods[0].page_size
    chain, num_readable = PageHashes(token_ids, size, cache_salt), len(token_ids) - 1 if reads_cache else 0
    hashes = chain.first(num_readable // size)
    depths = {page: depth for depth, page in enumerate(hashes, 1)}
    hits = find_hits(decode_pods + prefill_pods, depths, hashes)

    # Among equals, the pod that has had the fewest: then a light load still fills every pod's cache.
    def prefill_cost(pod: PodView) -> tuple[float, int]:
        return pod.backlog_tokens - hits[pod].saved_tokens, pod.num_assigned

    def decode_cost(pod: PodView) -> tuple[bool, float, int]:
        tokens = pod.backlog_tokens + _TOKENS_PER_SEQUENCE * pod.num_sequences - hits[pod].saved_tokens
        target = settings.itl_target_ms
        return bool(target and pod.load.step_ms(pod.num_sequences + 1) > target), tokens, pod.num_assigned

    decode = min(decode_pods, key=decode_cost)
    quickest = iter(heapq.nsmallest(2, prefill_pods, key=prefill_cost))
    prefill, spare = next(quickest, None), next(quickest, None)
    num_cached = size * decode.num_cached_pages(depths, hashes) + hits[decode].num_restored
    if prefill is None:
        is_remote, reason = False, "no prefill pod can take it"
    elif (limit := settings.local_prefill_tokens) is not None:
        is_remote = len(token_ids) - num_cached > limit
        reason = f"{'more than' if is_remote else 'at most'} {limit} uncached tokens (--local-prefill-tokens)"
    else:
        is_remote, reason = choose_way(
            settings, *(_candidate(pod, len(token_ids), hits[pod]) for pod in (decode, prefill))
        )
    if prefill and is_remote:
        num_cached = max(
            num_cached, size * prefill.num_cached_pages(depths, hashes) + hits[prefill].num_restored
        )
    else:
        prefill = spare = None
    hit = hits[prefill or decode]
    num_prefill = len(token_ids) - 1 - hit.num_tokens
    whys = _why(decode, decode_pods, hits), _why(prefill, prefill_pods, hits) if prefill else ""
    return Placement(
        decode, prefill, spare, num_prefill, num_cached, decode.identity, reason, hashes, hit.peer, *whys
    )


def _why(chosen: PodView, pods: list[PodView], hits: dict[PodView, Hit]) -> str:
    if len(pods) == 1:
        return "is the only choice"
    lead = hits[chosen].num_tokens - max([hits[pod].num_tokens for pod in pods if pod is not chosen])
    if lead > 0:
        return f"has {lead} more of its tokens cached than any other"
    if lead < 0:
        return f"is less busy than one that has {-lead} more of its tokens cached"
    return "is the least busy of those that have the most of it cached"


def choose_way(settings: RouterSettings, decode: Candidate, prefill: Candidate) -> tuple[bool, str]:
    """Whether the prefill pod should compute the prompt, and why."""
    if decode.num_uncached == 1 and not decode.num_restored:
        return False, "the decode pod has the whole prompt"
    shares_cores = decode.shares_cores and prefill.shares_cores
    if shares_cores and _joins_burst(decode):
        return False, "it joins a burst, on pods that share their cores and have no stream to protect"
    close_share = _CLOSE_SHARE
    if shares_cores and _runs_alone(decode, prefill):
        # Either pod would have the same cores, and a prefill pod is not worth any wait that one would notice.
        same_speed = replace(decode.load, transfer_token_ms=prefill.load.transfer_token_ms)
        prefill, close_share = replace(prefill, load=same_speed), 0
    is_long = decode.num_uncached > SHORT_PROMPT_TOKENS
    if not is_long and not decode.num_sequences:
        decode = _at_best(decode, prefill)
    local, remote = predict_local(settings, decode), predict_remote(settings, decode, prefill)
    hoped = remote if prefill.num_sequences else predict_remote(settings, decode, _at_best(prefill, decode))
    is_remote, why = _weigh(settings, local, hoped, close_share, is_long=is_long)
    return is_remote, (
        f"{why}; first token expected in {local.first_token_ms:.0f} ms if local, "
        f"{remote.first_token_ms:.0f} ms if remote"
    )


def _weigh(
    settings: RouterSettings, local: Prediction, remote: Prediction, close_share: float, *, is_long: bool
) -> tuple[bool, str]:
    if not local.keeps_gap:
        return True, "it would stall the decode pod's streams"
    if target := settings.ttft_target_ms:
        is_remote_in_time = remote.first_token_ms <= target
        if is_remote_in_time != (local.first_token_ms <= target):
            return is_remote_in_time, "only this way meets --ttft-target-ms"
    saving_ms = local.first_token_ms + local.work_ms - remote.first_token_ms - remote.work_ms
    if abs(saving_ms) > _CLOSE_MS + close_share * local.work_ms:
        return saving_ms > 0, "this way costs less"
    return is_long, f"the two ways are close, and the prompt is {'long' if is_long else 'short'}"


def _joins_burst(decode: Candidate) -> bool:
    """Kept on one pod, a burst's first answers ride along in its chunks, and need no steps of their own."""
    has_room = decode.num_uncached <= CONTENDED_CHUNK and decode.backlog_tokens < _MAX_BURST_TOKENS
    return has_room and decode.num_sequences > 0 and not decode.num_streams


def _runs_alone(decode: Candidate, prefill: Candidate) -> bool:
    """In one forward on idle pods. No stream can begin before that ends, so none can be stalled."""
    return not decode.num_sequences and not prefill.num_sequences and decode.num_uncached <= IDLE_CHUNK


def _at_best(idle: Candidate, other: Candidate) -> Candidate:
    """An idle pod is taken to be no slower than the other.

    Its times may be from a moment when the machine was busy, and only more work would correct them.
    """
    load = replace(
        idle.load,
        decode_step_ms=min(idle.load.decode_step_ms, other.load.decode_step_ms),
        prefill_token_ms=min(idle.load.prefill_token_ms, other.load.prefill_token_ms),
    )
    return replace(idle, load=load)


def _candidate(pod: PodView, num_tokens: int, hit: Hit) -> Candidate:
    return Candidate(
        pod.load,
        num_tokens - hit.num_pooled - hit.num_restored,
        pod.backlog_tokens,
        pod.num_sequences,
        pod.num_streams,
        shares_cores=bool(pod.info and pod.info.shares_cores),
        num_restored=hit.num_restored,
        restore_ms=(hit.num_tokens - hit.saved_tokens) * pod.load.prefill_token_ms,
    )
