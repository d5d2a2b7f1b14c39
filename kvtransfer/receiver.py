"""The decode pod's end of a transfer: holds the lease, and writes frames into the reserved memory."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
import torch

from kvrelay_core import rpc
from kvrelay_core.request import ChunkPolicy, Scores
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.messages import Frame, LeaseMessage, LeaseStart
from pod_engine.models.parts import Memory
from pod_engine.scheduler.plan import Reserved

_MAX_IDLE_CHANNELS = 64

LeaseMethod = Callable[..., Any]


class TransferError(Exception):
    """A transfer ended early. What arrived before that is whole."""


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
    """Frames are written on the asyncio loop, so none is written once `run` has been cancelled.

    After a failure it may run again, with another prefill pod, from where it has come to.
    """

    def __init__(self, memory: Memory, reserved: Reserved, start: LeaseStart, policy: ChunkPolicy) -> None:
        self.num_received = 0  # tokens
        self.num_bytes = 0
        self.chunks: tuple[int, ...] = ()
        self._num_hits = 0  # of the first lease that brought anything
        self._pool = memory.pool
        self._slots = reserved.slots
        self._device = memory.device
        self._state = self._unwritten_state = memory.states[reserved.state].view(torch.uint8)
        self._start = start
        self._outbox: rpc.Outbox[pod_pb2.LeaseMessage] | None = None
        self._policy = policy

    @property
    def end(self) -> int:
        """The first position that has not arrived."""
        return self._start.num_held + self.num_received

    @property
    def is_whole(self) -> bool:
        return self.num_received == len(self._slots) and not len(self._unwritten_state)

    @property
    def num_cached(self) -> int:
        """The hits in the prefill pod's cache that the decode pod now need not compute."""
        return 0 if len(self._unwritten_state) else min(self._num_hits, self.end - self._start.num_cached)

    def revise(self, policy: ChunkPolicy) -> None:
        self._policy = policy
        if self._outbox:
            self._outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(policy)))

    async def run(
        self, lease: LeaseMethod, on_scores: Callable[[Scores], None], timeout_s: float | None = None
    ) -> None:
        # Pages without their state count for nothing, and two pods' states must not mix.
        start = replace(
            self._start,
            num_held=self.end,
            num_cached=self._start.num_cached if len(self._state) else self.end,
        )
        self._unwritten_state, is_first = self._state, not self.num_bytes
        self._outbox = outbox = rpc.Outbox[pod_pb2.LeaseMessage]()
        outbox.put(to_proto(pod_pb2.LeaseMessage, LeaseMessage(self._policy, start)))
        call = lease(aiter(outbox), timeout=timeout_s)
        try:
            async for message in call:
                frame = None if message is None else from_proto(Frame, message)  # gRPC gives None for garbage
                if frame is None or frame.sealed().checksum != frame.checksum:
                    raise TransferError(f"the frame for position {self.end} is damaged: its checksum differs")
                (self._store_state if frame.state else self._store_pages)(frame)
                self.num_bytes += frame.num_bytes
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
        lacking = ", and without the whole state" * bool(len(self._unwritten_state))
        raise TransferError(f"it ended after {self.num_received} of {len(self._slots)} tokens{lacking}")

    def _store_state(self, frame: Frame) -> None:
        size = len(frame.state)
        if (
            self.num_received < len(self._slots)
            or size > len(self._unwritten_state)
            or frame.kv
            or frame.logprobs
        ):
            raise TransferError(f"a frame of {size} bytes of state does not fit at position {self.end}")
        self._device.upload(frame.state, self._unwritten_state[:size].copy_)
        self._unwritten_state = self._unwritten_state[size:]

    def _store_pages(self, frame: Frame) -> None:
        shape = self._pool.shape
        num_tokens, remainder = divmod(len(frame.kv), shape.slot_bytes)
        slots = self._slots[self.num_received :][:num_tokens]
        num_scores = 0 if self._start.prompt_logprobs is None else num_tokens
        if frame.start != self.end or remainder or not 0 < num_tokens == len(slots):
            raise TransferError(
                f"a frame of {len(frame.kv)} bytes for position {frame.start} does not fit at {self.end}"
            )
        if len(frame.logprobs) != num_scores:
            raise TransferError(f"a frame has {len(frame.logprobs)} scores, not {num_scores}")
        self._device.upload(
            frame.kv, lambda data: self._pool.write(slots, data.view(shape.dtype).view(num_tokens, -1))
        )
        self.num_received += num_tokens
