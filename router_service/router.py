"""One request's way through the router: admit it, check it, place it, stream its answer, and resume it."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field, replace

from kvrelay_core import rpc
from kvrelay_core.api import Chat, Delta, ModelInfo, Sampling
from kvrelay_core.deep_stack import DeepStack
from kvrelay_core.report import Identity
from kvrelay_core.request import ChunkPolicy
from kvrelay_core.settings import RouterSettings
from router_service.fleet.chunk_policy import choose_chunk_policy
from router_service.fleet.placement import place
from router_service.fleet.pods import Fleet
from router_service.fleet.registry import PodView, Registry
from router_service.request.admission import Admission
from router_service.request.answer import Answer
from router_service.request.attempt import Attempt
from router_service.request.monitor import Monitor, Origin
from router_service.request.retries import Retries
from router_service.request.served_model import Prompt, ServedModel
from router_service.request.workers import Workers, size_of

_REQUESTS_PER_DECODE_POD = 1024  # four times what one runs at once


@dataclass
class _Prompts:
    """The attempts on one decode pod that are still in prefill, whose chunk policies may be revised."""

    attempts: dict[str, Attempt] = field(default_factory=dict)
    basis: object = None  # what the policies were last computed from


class Router:
    def __init__(self, model: ServedModel, settings: RouterSettings, dialer: rpc.Dialer) -> None:
        self.model = model
        self.registry = Registry(model.checkpoint.config_hash)
        self.fleet = Fleet(self.registry, dialer, settings.failover_seconds, self._revise)
        self.monitor = Monitor()
        self.admission = Admission(self._max_requests, self.monitor.retry_after_s)
        self.workers = Workers()
        self._settings = settings
        self._deep_stack = DeepStack()
        self._prompts = defaultdict[PodView, _Prompts](_Prompts)
        self._suspects_turn = asyncio.Lock()
        self._suspect: Attempt | None = None

    @property
    def ready(self) -> bool:
        return self.fleet.started and not self.admission.draining and bool(self.registry.ready("decode"))

    @property
    def state(self) -> str:
        return "ready" if self.ready else "draining" if self.admission.draining else "no decode pod is ready"

    async def drain(self) -> None:
        """Turn unready, and wait for the last request to end."""
        asyncio.get_running_loop().call_soon(self.fleet.announce)
        await self.admission.drain()

    def model_info(self) -> ModelInfo:
        info = self.model.info
        return replace(
            info, context_length=min(info.context_length, self.fleet.max_tokens or info.context_length)
        )

    def chunk_policy(self, pod: PodView, attempt_id: str = "") -> ChunkPolicy:
        """The policy for an attempt on this decode pod, or for a new request if no id is given."""
        return choose_chunk_policy(self._settings, pod.load, contended=pod.is_contended(attempt_id))

    @contextlib.contextmanager
    def admit(self, origin: Origin, *, is_straggler: bool = True) -> Iterator[None]:
        """Count a request against the limit, or refuse it.

        While the router drains, it admits only stragglers: requests on connections opened earlier. Every gRPC
        call is one, since that port then takes no new connections.
        """
        with contextlib.ExitStack() as stack:
            with self.monitor.refusals(origin):
                stack.enter_context(self.admission.hold(is_straggler=is_straggler))
            yield

    async def tokenize(self, prompt: str | Chat) -> list[int]:
        return await self.workers.run(size_of(prompt), lambda: self.model.tokenize(prompt))

    async def accept(self, prompt: Prompt, sampling: Sampling) -> Answer:
        """Check a request, and return its answer, still empty. No pod holds anything for it yet."""
        context_length = self.model_info().context_length
        request = await self.workers.run(
            size_of(prompt) + size_of(sampling), lambda: self.model.prepare(prompt, sampling, context_length)
        )
        if request.params.grammar:
            await self._deep_stack.run(request.reply_format.check)
        return Answer(self.registry.mint_request_id(), request, self.model.tokenizer.token_bytes)

    async def generate(self, answer: Answer, origin: Origin) -> AsyncGenerator[Delta, None]:
        """Closing the generator cancels the request on its pods."""
        retries, identity = Retries(), None
        with self.monitor.watching(answer, origin) as on_delta:
            for number in itertools.count():
                attempt_id = f"{answer.id}.{number}" if number else answer.id
                attempt = await self._start(attempt_id, answer, origin, identity, alone=retries.is_suspect)
                with contextlib.closing(attempt):
                    while not answer.finished and (output := await attempt.next_output()):
                        if delta := answer.add(output):
                            if delta.matched_stop:
                                attempt.stop_choice(delta.index)
                            on_delta(delta)
                            yield delta
                if answer.finished:
                    return
                retries.record(attempt.loss, had_token=attempt.has_token)
                if answer.has_begun:  # the rest must come from a pod with the same weights
                    identity = attempt.placement.identity
                if attempt.loss:
                    answer.migrations += 1
                    self.monitor.moved(answer, attempt.loss.reason, orderly=attempt.loss.orderly)
                else:
                    self.monitor.fell_behind(answer)

    async def _start(
        self, attempt_id: str, answer: Answer, origin: Origin, identity: Identity | None, *, alone: bool
    ) -> Attempt:
        request = answer.request

        def fits(pod: PodView) -> bool:
            has_room = len(request.token_ids) + request.params.max_tokens <= pod.max_tokens
            return has_room and identity in (None, pod.identity)

        async with contextlib.AsyncExitStack() as turn:
            if alone:
                await turn.enter_async_context(self._suspects_turn)
            decode_pods = await self.fleet.wait_for_decode_pods(fits)
            attempt = self._place(
                attempt_id, answer, origin, decode_pods, [] if alone else self.registry.ready("prefill")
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
            reads_cache=start.params.prompt_logprobs is None,
            cache_salt=start.params.cache_salt,
            local_prefill_tokens=self._settings.local_prefill_tokens,
        )
        decode, policy = placement.decode, self.chunk_policy(placement.decode)
        answer.runs_on(decode.address, placement.num_cached)
        self.monitor.placed(remote=bool(placement.prefill))
        self.monitor.chose(policy)
        start = replace(
            start,
            chunk_policy=policy,
            prefill_pods=tuple(pod.address for pod in (placement.prefill, placement.spare) if pod),
            timeout_s=None if origin.deadline is None else origin.deadline - time.monotonic(),
        )
        attempt = Attempt(attempt_id, placement, self.fleet.links[decode].stream, start, self._on_progress)
        self._prompts[decode].attempts[attempt_id] = attempt
        return attempt

    def _on_progress(self, attempt: Attempt) -> None:
        decode = attempt.placement.decode
        if attempt is self._suspect and (attempt.has_token or attempt.closed):
            self._suspect = None
            self._suspects_turn.release()
        if (
            (prompts := self._prompts.get(decode))
            and prompts.attempts.pop(attempt.id, None)
            and not prompts.attempts
        ):
            del self._prompts[decode]
        self._revise(decode)

    def _revise(self, pod: PodView) -> None:
        if (prompts := self._prompts.get(pod)) is None:
            return
        # There may be many attempts, so their policies are recomputed only when `basis` has changed.
        live = pod.some_live_ids()
        basis = (
            self.chunk_policy(pod),
            [each for each in live if len(live) == 1 and each in prompts.attempts],
        )
        if basis == prompts.basis:
            return
        prompts.basis = basis
        for attempt in prompts.attempts.values():
            if (policy := self.chunk_policy(pod, attempt.id)) != attempt.policy:
                if policy.size != attempt.policy.size:
                    self.monitor.chose(policy)
                attempt.revise(policy)

    def _max_requests(self) -> int:
        return self._settings.max_requests or _REQUESTS_PER_DECODE_POD * max(
            1, len(self.registry.ready("decode"))
        )
