"""The decode pod's end of a transfer: holds the lease, and writes frames into the reserved memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from kvrelay_core import rpc
from kvrelay_core.request import ChunkPolicy, Phase, Scores
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.messages import Frame, LeaseMessage, LeaseStart, Push
from kvtransfer.transport import TransferError, Transport
from pod_engine.scheduler.plan import Reserved

_MAX_IDLE_CHANNELS = 64

LeaseMethod = Callable[..., Any]


def _lease(channel: grpc.aio.Channel) -> LeaseMethod:
    return pod_pb2_grpc.PrefillStub(channel).Lease


class Channels:
    """Lends each transfer a connection of its own, so that none queues behind another's frames."""

    def __init__(self, dialer: rpc.Dialer) -> None:
        self._dialer = dialer
        self._idle: list[tuple[str, grpc.aio.Channel]] = []  # oldest first, so those of pods that left go
        self._generation = dialer.generation  # of the certificate that those have

    @contextlib.asynccontextmanager
    async def borrow(
        self, address: str, method: Callable[[grpc.aio.Channel], Any] = _lease
    ) -> AsyncIterator[LeaseMethod]:
        if (generation := self._dialer.generation) != self._generation:
            outdated, self._idle, self._generation = self._idle, [], generation
            await asyncio.gather(*(channel.close() for _, channel in outdated))
        index = next((index for index, (own, _) in enumerate(self._idle) if own == address), None)
        channel = self._dialer.open(address) if index is None else self._idle.pop(index)[1]
        try:
            yield partial(method(channel), metadata=self._dialer.metadata)
        except BaseException:
            await channel.close()  # or its wait to reconnect would fail the next transfer too
            raise
        if generation != self._generation:
            await channel.close()
            return
        self._idle.append((address, channel))
        if len(self._idle) > _MAX_IDLE_CHANNELS:
            await self._idle.pop(0)[1].close()


class Transfer:
    """Once `run` has been cancelled, no write begins. `after_writes` waits for any that has.

    After a failure it may run again, with another prefill pod, from where it has come to.
    """

    def __init__(
        self,
        transport: Transport,
        reserved: Reserved,
        start: LeaseStart,
        *,
        lookback: int,
    ) -> None:
        """`lookback` is the pod's. Unless it is 0, what arrives is of use only once all of it has."""
        self.num_bytes = 0
        self.num_scored = 0
        self.chunks: tuple[int, ...] = ()
        self.cache_tier = ""
        self._num_hits = 0  # of the first lease that brought anything
        self._transport = transport
        self._regions = reserved.regions
        self._num_places = [0] * len(reserved.regions)  # by group: those that have arrived whole
        self._offsets = [0] * len(reserved.regions)  # and the bytes that have of the next
        self._is_all_or_nothing = bool(lookback)
        self._writing: asyncio.Future[None] | None = None
        self._start = start
        self._prefill_end = len(start.token_ids) - 1
        self._outbox: rpc.Outbox[pod_pb2.LeaseMessage] | None = None
        self._policy = ChunkPolicy(0, 0)

    @property
    def num_received(self) -> int:
        """Tokens, in the group that has had the most."""
        counts = zip(self._num_places, self._transport.stores, strict=True)
        return max(count for count, store in counts if not store.in_pieces)

    @property
    def is_whole(self) -> bool:
        return (
            self._ends == tuple(region.end for region in self._regions)
            and self._num_covered == self._prefill_end
        )

    @property
    def end(self) -> int:
        """The tokens that the decode pod can now go on from."""
        if self.is_whole:
            return self._prefill_end
        arrived = 0 if self._is_all_or_nothing else min(*self._ends, self._num_covered)
        return max(self._start.num_cached, arrived)  # a draft model's group may start before the hit's end

    @property
    def num_cached(self) -> int:
        """The hits in the prefill pod's cache that the decode pod now need not compute."""
        return min(self._num_hits, self.end - self._start.num_cached)

    @property
    def _ends(self) -> tuple[int, ...]:
        return tuple(
            region.start + count for region, count in zip(self._regions, self._num_places, strict=True)
        )

    @property
    def _num_covered(self) -> int:
        """The tokens that need not be computed again for their log-probabilities."""
        return self._prefill_end if self._start.prompt_logprobs is None else self.num_scored

    def revise(self, policy: ChunkPolicy) -> None:
        """The prefill pod is told only if what it has left takes more than one chunk."""
        smallest = min(policy.size or self._prefill_end, self._policy.size or self._prefill_end)
        self._policy = policy
        if self._prefill_end - self.end > smallest:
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
        self, lease: LeaseMethod, on_news: Callable[[Scores | Phase], None], timeout_s: float | None = None
    ) -> None:
        start = replace(
            self._start,
            num_held=self._ends,
            num_cached=self.end,
            num_scored=self.num_scored,
            memory_name=self._transport.memory_name,
        )
        self._offsets = [0] * len(self._regions)  # pieces of two pods' states must not mix
        is_first = not self.num_bytes
        self._outbox = outbox = rpc.Outbox[pod_pb2.LeaseMessage]()
        outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(self._policy, start)))
        call = lease(aiter(outbox), timeout=timeout_s)
        try:
            async for message in call:
                frame = None if message is None else from_proto(Frame, message)  # gRPC gives None for garbage
                if frame is None or frame.sealed().checksum != frame.checksum:
                    raise TransferError(
                        f"the frame after {self.num_received} tokens is damaged: its checksum differs"
                    )
                if frame.phases:
                    for phase in frame.phases:
                        on_news(phase)
                elif frame.logprobs:
                    self._count_scores(frame)
                    on_news(Scores(frame.logprobs))
                else:
                    await self._store(frame, call)
                    if is_first:
                        self._num_hits, self.cache_tier = frame.cached_tokens, frame.cache_tier
                    self.chunks += frame.chunks
                if self.is_whole:
                    return
        except grpc.aio.AioRpcError as error:
            raise TransferError(rpc.describe(error)) from None
        finally:
            call.cancel()
            outbox.close()
        wanted = sum(
            len(region.places) * self._transport.place_bytes[region.group] for region in self._regions
        )
        lacking = ", and without every score" * (self._num_covered < self._prefill_end)
        raise TransferError(f"it ended after {self.num_bytes} of {wanted} bytes{lacking}")

    def _send(self, push: Push | None) -> None:
        if self._outbox:
            self._outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(self._policy, push=push)))

    def _count_scores(self, frame: Frame) -> None:
        count, num_lacking = len(frame.logprobs), self._prefill_end - self._num_covered
        if frame.start != self.num_scored or count > num_lacking:
            raise TransferError(
                f"a frame of {count} scores for position {frame.start} does not fit at {self.num_scored}"
            )
        self.num_scored += count

    async def _store(self, frame: Frame, call: grpc.aio.Call) -> None:
        if not 0 <= (group := frame.group) < len(self._regions):
            raise TransferError(f"a frame is for cache group {group}, which this model lacks")
        size, place_bytes = self._transport.measure(frame), self._transport.place_bytes[group]
        free, expected = (
            self._regions[group].places[self._num_places[group] :],
            (self._ends[group], self._offsets[group]),
        )
        if (frame.start, frame.offset) != expected or not 0 < size <= len(free) * place_bytes - frame.offset:
            raise TransferError(
                f"a frame of {size} bytes for position {frame.start} does not fit at {expected[0]}"
            )
        num_whole, rest = divmod(frame.offset + size, place_bytes)
        if writing := self._transport.store(frame, free[: num_whole + bool(rest)], self._send):
            self._writing = asyncio.ensure_future(writing)
            await _see_through(self._writing, call)
        self._num_places[group] += num_whole
        self._offsets[group] = rest
        self.num_bytes += size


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
