"""The router's connections to one pod: its reports, and for a decode pod the stream of requests."""

import asyncio
from collections.abc import Callable

import grpc

from kvrelay_core import rpc
from kvrelay_core.errors import UnavailableError
from kvrelay_core.report import Load, Report
from kvrelay_core.request import Command, Output, Start
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from router_service.registry import PodView, Registry

_RETRY_S = 0.1
_LOAD_TIMEOUT_S = 2.0

Inbox = asyncio.Queue[Output | UnavailableError]


class PodLink:
    def __init__(self, registry: Registry, pod: PodView, on_change: Callable[[PodView], None]) -> None:
        self.tried = asyncio.Event()  # set once the pod has answered, or has failed to
        self._registry = registry
        self._pod = pod
        self._on_change = on_change
        self._channel = rpc.open_channel(pod.address)
        self._stub = pod_pb2_grpc.PodStub(self._channel)
        self._stream: DecodeStream | None = None

    async def follow(self) -> None:
        """Keep the registry's view of the pod current, until cancelled."""
        async with self._channel:
            while True:
                try:
                    await self._watch()
                except grpc.aio.AioRpcError as error:
                    self._registry.disconnect(self._pod, rpc.describe(error))
                    self._announce()
                await asyncio.sleep(_RETRY_S)

    async def current_load(self) -> Load:
        try:
            return from_proto(
                Load, await self._stub.GetLoad(pod_pb2.GetLoadRequest(), timeout=_LOAD_TIMEOUT_S)
            )
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"unreachable ({rpc.describe(error)})") from None

    def decode_stream(self) -> "DecodeStream":
        if self._stream is None or self._stream.ended:
            self._stream = DecodeStream(self._channel, self._pod.address)
        return self._stream

    async def _watch(self) -> None:
        """A stream starts with a snapshot, so a new one is the cure for a gap and for a restart alike."""
        call = self._stub.Watch(pod_pb2.WatchRequest())
        try:
            async for message in call:
                if not self._registry.apply(self._pod, from_proto(Report, message)):
                    return
                self._announce()
        finally:
            call.cancel()

    def _announce(self) -> None:
        self.tried.set()
        self._on_change(self._pod)


class DecodeStream:
    """Carries all of the router's requests to one decode pod. If it ends, they all fail."""

    def __init__(self, channel: grpc.aio.Channel, address: str) -> None:
        self._inboxes: dict[str, Inbox] = {}
        self._outbox = rpc.Outbox[pod_pb2.Command]()
        self._reading = asyncio.create_task(self._read(channel, address))

    @property
    def ended(self) -> bool:
        return self._reading.done()

    def start(self, request_id: str, start: Start) -> Inbox:
        self.send(Command(request_id, start=start))
        return self._inboxes.setdefault(request_id, Inbox())

    def send(self, command: Command) -> None:
        self._outbox.put(to_proto(pod_pb2.Command, command))

    def release(self, request_id: str) -> None:
        del self._inboxes[request_id]
        self.send(Command(request_id, release=True))

    async def _read(self, channel: grpc.aio.Channel, address: str) -> None:
        reason = "it closed the stream"
        try:
            async for message in pod_pb2_grpc.DecodeStub(channel).Serve(aiter(self._outbox)):
                for output in message.outputs:
                    if inbox := self._inboxes.get(output.request_id):
                        inbox.put_nowait(from_proto(Output, output))
        except grpc.aio.AioRpcError as error:
            reason = rpc.describe(error)
        finally:
            self._outbox.close()
            for inbox in self._inboxes.values():
                inbox.put_nowait(UnavailableError(f"lost the decode pod {address} ({reason})"))
