"""Starts a request's attempts: waits for pods, places the prompt, and gives it a chunk policy."""

import asyncio
import contextlib
import time
from dataclasses import replace

from kvrelay_core.report import Identity
from kvrelay_core.settings import RouterSettings
from router_service.fleet.chunk_policy import ChunkPolicies
from router_service.fleet.placement import place
from router_service.fleet.pods import Fleet
from router_service.fleet.registry import PodView, Registry
from router_service.request.answer import Answer
from router_service.request.attempt import Attempt
from router_service.request.monitor import Monitor
from router_service.request.origin import Origin


class Dispatcher:
    def __init__(
        self,
        settings: RouterSettings,
        registry: Registry,
        fleet: Fleet,
        chunk_policies: ChunkPolicies,
        monitor: Monitor,
    ) -> None:
        self.settings = settings
        self._registry = registry
        self._fleet = fleet
        self._chunk_policies = chunk_policies
        self._monitor = monitor
        self._suspects_turn = asyncio.Lock()
        self._suspect: Attempt | None = None

    async def start(
        self, attempt_id: str, answer: Answer, origin: Origin, identity: Identity | None, *, alone: bool
    ) -> Attempt:
        """`alone` is for a request that may be what crashes pods. Such requests run one at a time."""
        request = answer.request
        answer.timeline.begin(_placing(answer))

        def fits(pod: PodView) -> bool:
            has_room = len(request.token_ids) + request.params.max_tokens <= pod.max_tokens
            return has_room and identity in (None, pod.identity)

        async with contextlib.AsyncExitStack() as turn:
            if alone:
                await turn.enter_async_context(self._suspects_turn)
            decode_pods = await self._fleet.wait_for_decode_pods(fits)
            attempt = self._place(
                attempt_id, answer, origin, decode_pods, [] if alone else self._registry.ready("prefill")
            )
            if alone:
                self._suspect = attempt
                turn.pop_all()
            return attempt

    def _place(
        self,
        attempt_id: str,
        answer: Answer,
        origin: Origin,
        decode_pods: list[PodView],
        prefill_pods: list[PodView],
    ) -> Attempt:
        start = answer.remainder()
        placement = place(
            start.known_tokens,
            decode_pods,
            prefill_pods,
            self.settings,
            reads_cache=start.params.prompt_logprobs is None,
            cache_salt=start.params.cache_salt,
        )
        decode, stream = placement.decode, self._fleet.links[placement.decode].stream
        answer.runs_on(decode.address, placement.num_cached, placement.reason)
        if answer.timeline.is_kept:
            pod, note = (placement.prefill or decode).address, placement.explain()
            answer.timeline.end(_placing(answer), pod=pod, tokens=placement.num_prefill, note=note)
        self._monitor.placed(remote=bool(placement.prefill))
        start = replace(
            start,
            chunk_policy=self._chunk_policies.begin_prompt(decode, stream, attempt_id),
            prefill_pods=tuple(pod.address for pod in (placement.prefill, placement.spare) if pod),
            peer=placement.peer,
            trace_id=origin.trace_id,
            is_timed=answer.timeline.is_kept,
            timeout_s=None if origin.deadline is None else origin.deadline - time.monotonic(),
        )
        attempt = Attempt(attempt_id, placement, stream, start, answer.timeline, self._on_progress)
        (placement.prefill or decode).expect_pages(attempt_id, placement.pages)
        return attempt

    def _on_progress(self, attempt: Attempt) -> None:
        if attempt is self._suspect and (attempt.has_token or attempt.closed):
            self._suspect = None
            self._suspects_turn.release()
        self._chunk_policies.end_prompt(attempt.placement.decode, attempt.id)


def _placing(answer: Answer) -> str:
    return "failover" if answer.migrations else "route"
