"""One request on a decode pod: its job in the engine, and the transfer that fills its pages."""

import asyncio
import logging
from collections.abc import Callable

from kvrelay_core.request import ChunkPolicy, Failure, Output, PromptReport, Scores, Start, Token
from kvtransfer.messages import LeaseStart
from kvtransfer.receiver import Channels, Transfer, TransferError
from pod_engine.pod import Pod
from pod_engine.scheduler.plan import Event, Recalled, Reserved
from pod_engine.scheduler.sequence import Job

log = logging.getLogger(__name__)


class Request:
    """Starts at once, and holds its id on the pod until `release`."""

    def __init__(
        self, pod: Pod, channels: Channels, request_id: str, start: Start, emit: Callable[[Output], None]
    ) -> None:
        self._pod = pod
        self._channels = channels
        self._id = request_id
        self._start = start
        self._emit = emit
        self._policy = start.chunk_policy
        self._transfer: Transfer | None = None
        self._receiving: asyncio.Task[None] | None = None
        job = Job(request_id, start.token_ids, start.rules, "receive" if start.prefill_pod else "generate")
        pod.submit(job, start.chunk_policy, self._on_event)

    def revise(self, policy: ChunkPolicy) -> None:
        self._policy = policy
        self._pod.set_chunk_policy(self._id, policy)
        if self._transfer:
            self._transfer.revise(policy)

    def stop_choice(self, choice: int) -> None:
        self._pod.stop_choice(self._id, choice)

    def release(self) -> None:
        if self._receiving:
            self._receiving.cancel()  # first: the slots may be another request's from the next line on
        self._pod.release(self._id)

    def _on_event(self, event: Event) -> None:
        match event:
            case Token():
                self._emit(Output(self._id, token=event))
            case Scores():
                self._emit(Output(self._id, scores=event))
            case PromptReport():
                self._emit(Output(self._id, prompt=self._with_transfer(event)))
            case Failure():
                self._emit(Output(self._id, failure=event))
            case Reserved():
                prompt, scoring = self._start.token_ids, self._start.rules.prompt_logprobs
                lease = LeaseStart(
                    self._id, self._pod.info.identity, prompt, event.start, event.num_cached, scoring
                )
                self._transfer = Transfer(self._pod.memory, event, lease, self._policy)
                self._receiving = asyncio.create_task(self._receive(self._transfer))
            case Recalled() if self._transfer and self._receiving and self._receiving.cancel():
                log.warning("Stopped a transfer, because live streams need its pages (--kv-cache-tokens)")
                self._pod.end_transfer(self._id, self._transfer.end, whole=self._transfer.is_whole)

    async def _receive(self, transfer: Transfer) -> None:
        address = str(self._start.prefill_pod)
        try:
            async with self._channels.borrow(address) as channel:
                await transfer.run(channel, self._on_event)
        except TransferError as error:
            log.warning(
                "Computing the rest of a prompt here. Its transfer from %s failed: %s", address, error
            )
        self._pod.end_transfer(self._id, transfer.end, whole=transfer.is_whole)

    def _with_transfer(self, local: PromptReport) -> PromptReport:
        transfer = self._transfer
        if transfer is None:
            return local
        return PromptReport(
            cached_tokens=local.cached_tokens + transfer.num_cached,
            chunks=transfer.chunks + local.chunks,
            transferred_tokens=transfer.num_received,
            remote=transfer.is_whole,
        )
