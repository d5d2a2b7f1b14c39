"""One request's way through the router: admit it, check it, start it, stream its answer, and resume it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial

from kvrelay_core import rpc
from kvrelay_core.api import Chat, Delta, ModelInfo, Sampling
from kvrelay_core.checkpoint import lacks_experts
from kvrelay_core.errors import DeadlineError, GenerationError, InvalidRequestError
from kvrelay_core.families import FAMILIES
from kvrelay_core.request import Failure, Phase
from kvrelay_core.settings import RouterSettings
from router_service.chat.grammar_check import GrammarChecker
from router_service.fleet.chunk_policy import ChunkPolicies
from router_service.fleet.pods import Fleet
from router_service.fleet.registry import Registry
from router_service.request.admission import Admission
from router_service.request.answer import Answer
from router_service.request.dispatch import Dispatcher
from router_service.request.monitor import Monitor
from router_service.request.origin import Origin
from router_service.request.retries import Retries
from router_service.request.routed_experts import settle_routes
from router_service.request.served_model import Prompt, ServedModel
from router_service.request.tracing import Tracer
from router_service.request.workers import Workers, size_of

_REQUESTS_PER_DECODE_POD = 1024  # four times what one runs at once


class Router:
    def __init__(
        self, model: ServedModel, settings: RouterSettings, dialer: rpc.Dialer, tracer: Tracer | None = None
    ) -> None:
        checkpoint = model.checkpoint
        if settings.return_routed_experts and not FAMILIES[checkpoint.architecture].has_experts:
            raise lacks_experts(checkpoint)
        self.model = model
        self.registry = Registry(checkpoint.config_hash, return_routed_experts=settings.return_routed_experts)
        self.monitor = Monitor(tracer or Tracer())
        self.chunk_policies = ChunkPolicies(settings, self.monitor.chose)
        self.fleet = Fleet(self.registry, dialer, settings.failover_seconds, self.chunk_policies.revise)
        self.dispatcher = Dispatcher(settings, self.registry, self.fleet, self.chunk_policies, self.monitor)
        self.admission = Admission(self._max_requests, self.monitor.retry_after_s)
        self.workers = Workers()
        self._settings = settings
        self._grammar_checker = GrammarChecker(self.workers)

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

    @contextlib.contextmanager
    def admit(self, origin: Origin, *, is_straggler: bool = True) -> Iterator[None]:
        """Count a request against the limit, or refuse it. All of its handling belongs in this block.

        While the router drains, it admits only stragglers: requests on connections opened earlier. Every gRPC
        call is one, since that port then takes no new connections.
        """
        with self.monitor.handling(origin), self.admission.hold(is_straggler=is_straggler):
            yield

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        return await self.workers.run(
            size_of(prompt), lambda: self.model.tokenize(prompt, add_special_tokens)
        )

    async def accept(self, prompt: Prompt, sampling: Sampling, *, cuts_max_tokens: bool = False) -> Answer:
        """Check a request, and return its answer, still empty. No pod holds anything for it yet.

        With `cuts_max_tokens`, a max_tokens that goes beyond the context is cut to fit.
        """
        context_length, tokenizer = self.model_info().context_length, self.model.tokenizer
        sampling = settle_routes(sampling, are_kept=self._settings.return_routed_experts)
        request = await self.workers.run(
            size_of(prompt) + size_of(sampling),
            lambda: self.model.prepare(prompt, sampling, context_length, cuts_max_tokens=cuts_max_tokens),
        )
        if length := len(request.params.grammar):
            reply_format = await self._grammar_checker.fit(request.reply_format, length)
            if reply_format is not request.reply_format:
                request = await self.workers.run(length, partial(request.with_format, reply_format))
        shown_bytes = tokenizer.spelled_bytes if sampling.skip_special_tokens is False else None
        return Answer(self.registry.mint_request_id(), request, tokenizer.token_bytes, shown_bytes)

    async def generate(self, answer: Answer, origin: Origin) -> AsyncGenerator[Delta, None]:
        """The deltas of `generate_batches`, one by one."""
        async with contextlib.aclosing(self.generate_batches(answer, origin)) as batches:
            async for deltas in batches:
                for delta in deltas:
                    yield delta

    async def generate_batches(self, answer: Answer, origin: Origin) -> AsyncGenerator[list[Delta], None]:
        """Yield the deltas that have arrived, without waiting for more.

        So the busier the router, the more tokens share each wake-up and each write. Closing the generator
        cancels the request on its pods.
        """
        retries, identity = Retries(), None
        with self.monitor.watching(answer, origin) as on_deltas:
            answer.timeline.add(Phase("prepare", origin.arrival, time.monotonic()))
            for number in itertools.count():
                attempt_id = f"{answer.id}.{number}" if number else answer.id
                attempt = await self.dispatcher.start(
                    attempt_id, answer, origin, identity, alone=retries.is_suspect
                )
                with contextlib.closing(attempt):
                    while not answer.finished and (outputs := await attempt.next_outputs()):
                        if deltas := answer.add_all(outputs):
                            for delta in deltas:
                                if delta.matched_stop:
                                    attempt.stop_choice(delta.index)
                            on_deltas(deltas)
                            yield deltas
                if answer.finished:
                    return
                if attempt.failure:
                    raise _as_error(attempt.failure)
                retries.record(attempt.loss, had_token=attempt.has_token)
                if answer.has_begun:  # the rest must come from a pod with the same weights
                    identity = attempt.placement.identity
                if attempt.loss:
                    answer.migrations += 1
                    self.monitor.moved(answer, origin, attempt.loss.reason, orderly=attempt.loss.orderly)
                else:
                    self.monitor.fell_behind(answer, origin)

    def _max_requests(self) -> int:
        return self._settings.max_requests or _REQUESTS_PER_DECODE_POD * max(
            1, len(self.registry.ready("decode"))
        )


def _as_error(failure: Failure) -> Exception:
    kind = DeadlineError if failure.expired else InvalidRequestError if failure.invalid else GenerationError
    return kind(failure.message)
