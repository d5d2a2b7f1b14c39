"""The Prefill service: one lease is one prompt, computed and sent for as long as its stream lasts."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from kvrelay_core import rpc
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.logs import about
from kvrelay_core.request import Failure, SamplingParams, Scores
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.messages import Frame, LeaseMessage, LeaseStart
from kvtransfer.sender import region_frames, score_frames
from kvtransfer.transport import Transport
from pod_engine.scheduler.plan import Computed, Event
from pod_engine.scheduler.sequence import Destination, Job, SharedPolicy
from pod_engine.serving.pod import Pod
from pod_engine.serving.stopwatch import Stopwatch

# The decode pod ends a lease once it has every frame. If this side ended it first, a revision that crossed
# with the end would fail the call.
_LINGER_S = 2.0

log = logging.getLogger(__name__)


class PrefillServicer(pod_pb2_grpc.PrefillServicer):
    def __init__(self, pod: Pod, transport: Transport) -> None:
        self._pod = pod
        self._transport = transport

    async def Lease(  # type: ignore[override]
        self, messages: AsyncIterator[pod_pb2.LeaseMessage], context: rpc.Context
    ) -> None:
        first = from_proto(LeaseMessage, await anext(messages, pod_pb2.LeaseMessage()))
        if first.start is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a lease's first message needs a start")
        if difference := self._pod.info.identity.difference(first.start.identity):
            reason = f"the prefill pod and the decode pod don't match: {difference}"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)

        events: asyncio.Queue[Event] = asyncio.Queue()
        try:
            job = _export_job(first.start, len(self._transport.stores))
            watch = Stopwatch() if job.is_timed else None  # before the engine's thread can begin the job
            self._pod.submit(job, policy := SharedPolicy(first.chunk_policy), events.put_nowait)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        transport = self._transport.towards(first.start.memory_name)
        revisions = asyncio.create_task(_follow(job, transport, policy, messages))
        try:
            try:
                await self._send(job, first.start.trace_id, watch, transport, events, context)
                if transport.loan_s:
                    await asyncio.wait([revisions], timeout=transport.loan_s)
            finally:
                transport.end_loan(job.id)
                self._pod.release(job.id)
            await asyncio.wait([revisions], timeout=_LINGER_S)
        finally:
            revisions.cancel()

    async def _send(
        self,
        job: Job,
        trace_id: str,
        watch: Stopwatch | None,
        transport: Transport,
        events: asyncio.Queue[Event],
        context: rpc.Context,
    ) -> None:
        meters, arrival, num_computed, num_bytes = self._pod.meters, time.monotonic(), 0, 0
        num_scored = job.destination.num_scored
        log.debug("Prefill began", extra=about(job.id, trace_id=trace_id, prompt_tokens=len(job.prompt)))
        try:
            while True:
                event = await events.get()
                phases = watch.phases_before(event) if watch else ()
                if phases and not await self._write(Frame(0, phases=phases).sealed(), 0, context):
                    return
                match event:
                    case Scores():
                        for frame in score_frames(event, num_scored):
                            if not await self._write(frame, 0, context):
                                return
                        num_scored += len(event.logprobs)
                    case Failure():
                        await context.abort(grpc.StatusCode.INTERNAL, event.message)
                    case Computed():
                        num_computed += sum(event.chunks)
                        if event.last:
                            meters.add(prompt_tokens=len(job.prompt), prefix_hit_tokens=event.cached_tokens)
                        for frame in region_frames(transport, event, job.id):
                            num_bytes += (size := transport.measure(frame))
                            if not await self._write(frame, size, context):
                                return
                            await transport.wait_for_turn(job.id)
                        if event.last:
                            return
        finally:
            fields = about(
                job.id,
                trace_id=trace_id,
                prompt_tokens=len(job.prompt),
                computed_tokens=num_computed,
                sent_bytes=num_bytes,
                total_ms=1000 * (time.monotonic() - arrival),
            )
            log.info("Prefill ended", extra=fields)

    async def _write(self, frame: Frame, num_bytes: int, context: rpc.Context) -> bool:
        started = time.monotonic()
        try:
            return await rpc.try_write(context, to_proto(pod_pb2.Frame, frame))
        finally:  # the decode pod may end the lease before the last write returns
            self._pod.meters.add(
                transfer_sent_bytes=num_bytes, transfer_send_seconds=time.monotonic() - started
            )


async def _follow(
    job: Job, transport: Transport, policy: SharedPolicy, messages: AsyncIterator[pod_pb2.LeaseMessage]
) -> None:
    async for message in messages:
        if (own := from_proto(LeaseMessage, message)).push:
            transport.push(own.push, job.id)
        else:
            policy.current = own.chunk_policy


def _export_job(start: LeaseStart, num_groups: int) -> Job:
    held, cached, end = start.num_held, start.num_cached, len(start.token_ids) - 1
    if len(held) != num_groups:
        raise InvalidRequestError(f"the lease is for {len(held)} cache groups, and this pod has {num_groups}")
    if not all(0 <= each <= end for each in (*held, start.num_scored)) or not 0 <= cached < end:
        raise InvalidRequestError(f"of {end} tokens, {held} held and {cached} cached leave nothing to send")
    params = SamplingParams(
        max_tokens=0,
        prompt_logprobs=start.prompt_logprobs,
        cache_salt=start.cache_salt,
        priority=start.priority,
    )
    destination = Destination(held, cached, start.num_scored)
    return Job(
        start.request_id,
        start.token_ids,
        params,
        "export",
        destination,
        batch_id=start.batch_id,
        peer=start.peer,
        is_timed=start.is_timed,
    )


def add_service(pod: Pod, server: grpc.aio.Server, transport: Transport) -> str:
    pod_pb2_grpc.add_PrefillServicer_to_server(PrefillServicer(pod, transport), server)
    return str(pod_pb2.DESCRIPTOR.services_by_name["Prefill"].full_name)
