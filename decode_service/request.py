"""One request on a decode pod: its grammar, its job in the engine, and the transfer that fills its pages."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from decode_service.grammars import Grammars, OpenGrammar
from kvrelay_core.errors import InvalidRequestError, UnavailableError
from kvrelay_core.logs import about
from kvrelay_core.request import (
    ChunkPolicy,
    Failure,
    Output,
    Phase,
    PromptReport,
    PromptRoutes,
    Scores,
    Start,
    Token,
)
from kvtransfer.messages import LeaseStart
from kvtransfer.receiver import Channels, Transfer
from kvtransfer.transport import TransferError, Transport
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.scheduler.plan import Event, Recalled, Reserved
from pod_engine.scheduler.sequence import Job, SharedPolicy
from pod_engine.serving.pod import Pod
from pod_engine.serving.stopwatch import Stopwatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shared:
    """What the requests of one pod share."""

    pod: Pod
    transport: Transport
    channels: Channels
    grammars: Grammars


class RouterPolicy(SharedPolicy):
    """The chunk policy of one router's requests, here and on the prefill pods that work for them."""

    def __init__(self) -> None:
        super().__init__(ChunkPolicy(0, 0))
        self.transfers: list[Transfer] = []  # those under way, which are at most the running sequences

    def revise(self, policy: ChunkPolicy) -> None:
        if policy != self.current:
            self.current = policy
            for transfer in self.transfers:
                transfer.revise(policy.for_prefill_pods())


class Request:
    """Starts at once, and holds its id on the pod until `release`."""

    def __init__(
        self,
        shared: Shared,
        request_id: str,
        start: Start,
        policy: RouterPolicy,
        emit: Callable[[Output], None],
    ) -> None:
        self._shared = shared
        self._pod = shared.pod
        self._id = request_id
        self._start = start
        self._emit = emit
        self._policy = policy
        self._transfer: Transfer | None = None
        self._prefill_pod = ""
        self._submitted = False
        self._grammar: OpenGrammar | None = None
        self._compiling: asyncio.Task[None] | None = None
        self._receiving: asyncio.Task[None] | None = None
        self._arrival = time.monotonic()
        self._watch = Stopwatch() if start.is_timed else None
        self._last_token_times: dict[int, float] = {}  # by choice
        self._num_tokens = 0
        self._expiry: asyncio.TimerHandle | None = None
        log.debug("Decode began", extra=self._about(prompt_tokens=len(start.token_ids)))
        if start.timeout_s is not None:
            self._expiry = asyncio.get_running_loop().call_later(start.timeout_s, self._expire)
        if start.params.grammar:
            self._grammar = shared.grammars.acquire(start.params)
            self._compiling = self._start_task(self._submit_once_compiled(self._grammar))
        else:
            self._submit(self._job(None))

    def stop_choice(self, choice: int) -> None:
        if self._submitted:
            self._pod.stop_choice(self._id, choice)

    def release(self) -> None:
        self._stop()
        fields = self._about(
            prompt_tokens=len(self._start.token_ids),
            received_tokens=self._transfer.num_received if self._transfer else 0,
            generated_tokens=self._num_tokens,
            total_ms=1000 * (time.monotonic() - self._arrival),
        )
        log.info("Decode ended", extra=fields)

    def _about(self, **fields: object) -> dict[str, Any]:
        return about(self._id, trace_id=self._start.trace_id, **fields)

    def _stop(self) -> None:
        for pending in (self._expiry, self._compiling, self._receiving):
            if pending:
                pending.cancel()  # first: the slots may be another request's from the release on
        was_submitted, self._submitted = self._submitted, False
        if was_submitted and self._transfer:
            self._transfer.after_writes(self._release_job)
        elif was_submitted:
            self._release_job()
        elif not self._transfer:  # with one, the job's release may be still to come
            self._release_grammar()

    def _release_job(self) -> None:
        self._pod.release(self._id)
        self._release_grammar()

    def _release_grammar(self) -> None:
        grammar, self._grammar = self._grammar, None
        if grammar:
            self._shared.grammars.release(grammar)

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error that nobody expected must still end the request."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("A request failed", exc_info=error, extra=self._about())
                self._stop()
                self._on_event(Failure(f"the decode pod met an unexpected {type(error).__name__}"))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def _expire(self) -> None:
        self._stop()
        self._on_event(Failure("the request's deadline has passed", expired=True))

    async def _submit_once_compiled(self, grammar: OpenGrammar) -> None:
        try:
            self._submit(self._job(await grammar.compiled()))
        except (InvalidRequestError, UnavailableError) as error:
            self._on_event(Failure(str(error), invalid=isinstance(error, InvalidRequestError)))

    def _job(self, grammar: RemoteGrammar | None) -> Job:
        start = self._start
        kind: Literal["receive", "generate"] = "receive" if start.prefill_pods else "generate"
        return Job(
            self._id,
            start.token_ids,
            start.params,
            kind,
            grammar=grammar,
            resumed={each.choice: each.token_ids for each in start.resumed},
            batch_id=start.batch_id,
            peer=start.peer,
            is_timed=start.is_timed,
        )

    def _submit(self, job: Job) -> None:
        try:
            self._pod.submit(job, self._policy, self._on_event)
            self._submitted = True
        except InvalidRequestError as error:
            self._on_event(Failure(str(error), invalid=True))

    def _on_event(self, event: Event) -> None:
        if self._watch:
            for phase in self._watch.phases_before(event):
                self._emit(Output(self._id, phase=phase))
        match event:
            case Token():
                self._emit(Output(self._id, token=event))
                self._time_token(event.choice)
            case Scores():
                self._emit(Output(self._id, scores=event))
            case PromptRoutes():
                self._emit(Output(self._id, routes=event))
            case PromptReport():
                self._emit(Output(self._id, prompt=self._with_transfer(event)))
                self._pod.meters.add(
                    prompt_tokens=len(self._start.known_tokens), prefix_hit_tokens=event.cached_tokens
                )
            case Failure():
                self._emit(Output(self._id, failure=event))
            case Reserved():
                self._transfer = Transfer(
                    self._shared.transport,
                    event,
                    self._lease(event),
                    lookback=self._pod.info.lookback,
                )
                self._receiving = self._start_task(self._receive(self._transfer))
            case Recalled() if (
                self._submitted and self._transfer and self._receiving and self._receiving.cancel()
            ):
                message = "Stopped a transfer, because live streams need its pages (--kv-cache-tokens)"
                log.warning(message, extra=self._about())
                self._end_transfer(self._transfer)

    def _end_transfer(self, transfer: Transfer) -> None:
        transfer.after_writes(partial(self._pod.end_transfer, self._id, transfer.end, transfer.num_scored))

    def _time_token(self, choice: int) -> None:
        now, meters = time.monotonic(), self._pod.meters
        if choice in self._last_token_times:
            meters.token_gap.observe(now - self._last_token_times[choice])
        elif not self._num_tokens:
            meters.first_token.observe(now - self._arrival)
        self._last_token_times[choice] = now
        self._num_tokens += 1
        meters.add(generated_tokens=1)

    def _lease(self, reserved: Reserved) -> LeaseStart:
        return LeaseStart(
            request_id=self._id,
            identity=self._pod.info.identity,
            token_ids=self._start.known_tokens,
            num_held=tuple(region.start for region in reserved.regions),
            num_cached=reserved.num_cached,
            prompt_logprobs=self._start.params.prompt_logprobs,
            cache_salt=self._start.params.cache_salt,
            priority=self._start.params.priority,
            batch_id=self._start.batch_id,
            peer=self._start.peer,
            trace_id=self._start.trace_id,
            is_timed=self._start.is_timed,
        )

    async def _receive(self, transfer: Transfer) -> None:
        meters, started, addresses = self._pod.meters, time.monotonic(), self._start.prefill_pods
        transfer.revise(self._policy.current.for_prefill_pods())
        self._policy.transfers.append(transfer)
        try:
            for address, following in zip(addresses, [*addresses[1:], None], strict=True):
                try:
                    await self._receive_from(address, transfer)
                except TransferError as error:
                    meters.add(transfer_failures=1)
                    what = (
                        f"Asking {following} for the rest of a prompt"
                        if following
                        else "Computing the rest of a prompt here"
                    )
                    log.warning(
                        "%s. Its transfer from %s failed: %s", what, address, error, extra=self._about()
                    )
                else:
                    meters.add(transfers=1)
                    break
        finally:
            self._policy.transfers.remove(transfer)
            meters.add(
                transfer_received_bytes=transfer.num_bytes,
                transfer_receive_seconds=time.monotonic() - started,
            )
        self._end_transfer(transfer)

    async def _receive_from(self, address: str, transfer: Transfer) -> None:
        num_bytes, now = transfer.num_bytes, asyncio.get_running_loop().time()
        # A little later than this pod's own deadline, which gives the better message.
        timeout_s = self._expiry.when() - now + 1 if self._expiry else None
        asked_s = computed_s = self._watch.now() if self._watch else 0.0
        num_received, problem = transfer.num_received, "it was stopped"

        def hear(news: Scores | Phase) -> None:
            nonlocal computed_s
            if isinstance(news, Scores):
                self._on_event(news)
            else:
                self._emit(Output(self._id, phase=news.shifted(asked_s, address)))
                computed_s = asked_s + news.end_s

        try:
            async with self._shared.channels.borrow(address) as lease:
                await transfer.run(lease, hear, timeout_s)
            problem = ""
        except TransferError as error:
            problem = str(error)
            raise
        finally:
            if transfer.num_bytes > num_bytes:
                self._prefill_pod = address
            if self._watch:
                tokens = transfer.num_received - num_received
                phase = Phase("transfer", computed_s, self._watch.now(), "", tokens, problem, bool(problem))
                self._emit(Output(self._id, phase=phase))

    def _with_transfer(self, local: PromptReport) -> PromptReport:
        transfer = self._transfer
        if transfer is None:
            return local
        return PromptReport(
            cached_tokens=local.cached_tokens + transfer.num_cached,
            chunks=transfer.chunks + local.chunks,
            transferred_tokens=transfer.num_received,
            remote=transfer.is_whole,
            prefill_pod=self._prefill_pod,
            cache_tier=local.cache_tier or (transfer.cache_tier if transfer.num_cached else ""),
        )
