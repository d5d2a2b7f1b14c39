"""The decode pod's end of a transfer: holds the lease, and writes frames into the reserved memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from kvrelay_core import rpc
from kvrelay_core.request import ChunkPolicy, Scores
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.messages import Frame, LeaseMessage, LeaseStart, Push
from kvtransfer.transport import TransferError, Transport
from pod_engine.scheduler.plan import Reserved

_MAX_IDLE_CHANNELS = 64

LeaseMethod = Callable[..., Any]


class Channels:
    """Lends each transfer a connection of its own, so that none queues behind another's frames."""

    def __init__(self, dialer: rpc.Dialer) -> None:
        self._dialer = dialer
        self._idle: list[tuple[str, grpc.aio.Channel]] = []  # oldest first, so those of pods that left go

    @contextlib.asynccontextmanager
    async def borrow(self, address: str) -> AsyncIterator[LeaseMethod]:
        index = next((index for index, (own, _) in enumerate(self._idle) if own == address), None)
        channel = self._dialer.open(address) if index is None else self._idle.pop(index)[1]
        try:
            yield partial(pod_pb2_grpc.PrefillStub(channel).Lease, metadata=self._dialer.metadata)
        except BaseException:
            await channel.close()  # or its wait to reconnect would fail the next transfer too
            raise
        self._idle.append((address, channel))
        if len(self._idle) > _MAX_IDLE_CHANNELS:
            await self._idle.pop(0)[1].close()


class Transfer:
    """Once `run` has been cancelled, no write begins. `after_writes` waits for any that has.

    After a failure it may run again, with another prefill pod, from where it has come to.
    """

    def __init__(
        self, transport: Transport, reserved: Reserved, start: LeaseStart, policy: ChunkPolicy
    ) -> None:
        self.num_received = 0  # tokens
        self.num_bytes = 0
        self.chunks: tuple[int, ...] = ()
        self._num_hits = 0  # of the first lease that brought anything
        self._transport = transport
        self._slots = reserved.slots
        self._state = reserved.state
        self._state_lacking = transport.state_bytes
        self._writing: asyncio.Future[None] | None = None
        self._start = start
        self._outbox: rpc.Outbox[pod_pb2.LeaseMessage] | None = None
        self._policy = policy

    @property
    def end(self) -> int:
        """The first position that has not arrived."""
        return self._start.num_held + self.num_received

    @property
    def is_whole(self) -> bool:
        return self.num_received == len(self._slots) and not self._state_lacking

    @property
    def num_cached(self) -> int:
        """The hits in the prefill pod's cache that the decode pod now need not compute."""
        return 0 if self._state_lacking else min(self._num_hits, self.end - self._start.num_cached)

    def revise(self, policy: ChunkPolicy) -> None:
        self._policy = policy
        self._send(None)

    def after_writes(self, callback: Callable[[], None]) -> None:
        """Call it once the reserved memory may be used for other things: at once, if it can be."""

        def call(_: object = None) -> None:
            self._transport.fence()
            callback()

        if self._writing and not self._writing.done():
            self._writing.add_done_callback(call)
        else:
            call()

    async def run(
        self, lease: LeaseMethod, on_scores: Callable[[Scores], None], timeout_s: float | None = None
    ) -> None:
        # Pages without their state count for nothing, and two pods' states must not mix.
        start = replace(
            self._start,
            num_held=self.end,
            num_cached=self._start.num_cached if self._transport.state_bytes else self.end,
        )
        self._state_lacking, is_first = self._transport.state_bytes, not self.num_bytes
        self._outbox = outbox = rpc.Outbox[pod_pb2.LeaseMessage]()
        outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(self._policy, start)))
        call = lease(aiter(outbox), timeout=timeout_s)
        try:
            async for message in call:
                frame = None if message is None else from_proto(Frame, message)  # gRPC gives None for garbage
                if frame is None or frame.sealed().checksum != frame.checksum:
                    raise TransferError(f"the frame for position {self.end} is damaged: its checksum differs")
                await self._store(frame, call)
                if is_first:
                    self._num_hits = frame.cached_tokens
                self.chunks += frame.chunks
                if frame.logprobs:
                    on_scores(Scores(frame.logprobs))
                if self.is_whole:
                    return
        except grpc.aio.AioRpcError as error:
            raise TransferError(rpc.describe(error)) from None
        finally:
            call.cancel()
            outbox.close()
        lacking = ", and without the whole state" * bool(self._state_lacking)
        raise TransferError(f"it ended after {self.num_received} of {len(self._slots)} tokens{lacking}")

    def _send(self, push: Push | None) -> None:
        if self._outbox:
            self._outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(self._policy, push=push)))

    async def _store(self, frame: Frame, call: grpc.aio.Call) -> None:
        transport, (num_tokens, num_state_bytes) = self._transport, self._transport.measure(frame)
        slots = self._slots[self.num_received :][:num_tokens]
        if num_state_bytes:
            fits = (
                self.num_received == len(self._slots)
                and not num_tokens
                and num_state_bytes <= self._state_lacking
            )
        else:
            fits = frame.start == self.end and 0 < num_tokens == len(slots)
        if not fits:
            what = f"{num_state_bytes} bytes of state" if num_state_bytes else f"{num_tokens} tokens"
            raise TransferError(f"a frame of {what} for position {frame.start} does not fit at {self.end}")
        num_scores = 0 if self._start.prompt_logprobs is None else num_tokens
        if len(frame.logprobs) != num_scores:
            raise TransferError(f"a frame has {len(frame.logprobs)} scores, not {num_scores}")
        offset = transport.state_bytes - self._state_lacking
        if writing := transport.store(frame, slots, self._state, offset, self._send):
            self._writing = asyncio.ensure_future(writing)
            await _see_through(self._writing, call)
        self.num_received += num_tokens
        self._state_lacking -= num_state_bytes
        self.num_bytes += transport.num_bytes(frame)


async def _see_through(writing: asyncio.Future[None], call: grpc.aio.Call) -> None:
    """A cancel takes effect only once the writes have ended. Until then they need the lease."""

    async def stop_if_lost() -> None:
        if await call.code() == grpc.StatusCode.UNAVAILABLE:
            writing.cancel()

    cancel, watch = None, asyncio.create_task(stop_if_lost())
    while not writing.done():
        try:
            await asyncio.wait([writing])
        except asyncio.CancelledError as error:
            cancel = error
    watch.cancel()
    lost = TransferError("the connection broke while a frame was on its way")
    if ending := cancel or (lost if writing.cancelled() else writing.exception()):
        raise ending
