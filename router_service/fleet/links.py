"""The router's connections to one pod: its reports, and for a decode pod the stream of requests."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from kvrelay_core import rpc
from kvrelay_core.errors import UnavailableError
from kvrelay_core.report import Load, Report
from kvrelay_core.request import Command, Output, Start, Token
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from router_service.fleet.registry import PodView, Registry
from router_service.fleet.wakeups import Wakeups

_RETRY_S = 0.1
_LOAD_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loss:
    """A decode pod has gone, with its requests."""

    reason: str
    orderly: bool  # the pod shut down on purpose, so no request is suspected of crashing it


Listener = Callable[[Output | Loss], None]


class PodLink:
    def __init__(
        self, registry: Registry, pod: PodView, dialer: rpc.Dialer, on_change: Callable[[PodView], None]
    ) -> None:
        self.tried = asyncio.Event()  # set once the pod has answered, or has failed to
        self.stream = DecodeStream()
        self._registry = registry
        self._pod = pod
        self._on_change = on_change
        self._dialer = dialer
        self._metadata = dialer.metadata
        self._stub: pod_pb2_grpc.PodAsyncStub  # from the first attempt to connect
        self._refusal: str | None = None  # the last that was logged, since the pod last answered

    async def follow(self) -> None:
        """Keep the registry's view of the pod current, until cancelled."""
        while True:
            generation = self._dialer.generation
            async with self._dialer.open(self._pod.address) as channel:
                self._stub = pod_pb2_grpc.PodStub(channel)
                try:
                    while generation == self._dialer.generation:
                        self._lose(await self._stay_connected(channel), orderly=self._pod.draining)
                        await asyncio.sleep(_RETRY_S)
                finally:
                    self.stream.fail(Loss(f"left the decode pod {self._pod.address}", orderly=True))

    async def current_load(self, *, with_traffic: bool = False) -> Load:
        request = pod_pb2.GetLoadRequest(with_traffic=with_traffic)
        call = self._stub.GetLoad(request, timeout=_LOAD_TIMEOUT_S, metadata=self._metadata)
        try:
            return from_proto(Load, await call)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"unreachable ({rpc.describe(error)})") from None

    async def _stay_connected(self, channel: grpc.aio.Channel) -> str:
        """Run the streams of reports and of requests until either ends, and return the reason."""
        serve = self.stream.run(channel, self._metadata)
        tasks = [asyncio.create_task(self._watch()), asyncio.create_task(serve)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        return next(task.result() for task in tasks if task in done)

    async def _watch(self) -> str:
        """Apply the pod's reports. After a missed one, open a new stream, which starts with a snapshot."""
        while True:
            call = self._stub.Watch(pod_pb2.WatchRequest(), metadata=self._metadata)
            try:
                async for message in call:
                    if message is None or not self._registry.apply(self._pod, from_proto(Report, message)):
                        break
                    self._refusal = None
                    self._announce()
            except grpc.aio.AioRpcError as error:
                if (refusal := rpc.refusal(error)) and refusal != self._refusal:
                    self._refusal = refusal
                    log.error("The %s pod %s is not used: %s", self._pod.role, self._pod.address, refusal)
                return rpc.describe(error)
            finally:
                call.cancel()
            await asyncio.sleep(_RETRY_S)

    def _lose(self, reason: str, *, orderly: bool) -> None:
        """Mark the pod as gone before failing its requests, so that they aren't placed on it again."""
        self._registry.disconnect(self._pod, reason)
        lost, self.stream = self.stream, DecodeStream()
        self._announce()
        lost.fail(Loss(f"lost the decode pod {self._pod.address} ({reason})", orderly))

    def _announce(self) -> None:
        self.tried.set()
        self._on_change(self._pod)


class DecodeStream:
    """Carries all of the router's requests to one decode pod, for as long as one connection lasts."""

    def __init__(self) -> None:
        self.wakeups = Wakeups()
        self._listeners: dict[str, Listener] = {}
        self._outbox = rpc.Outbox[pod_pb2.Command]()
        self._used = asyncio.Event()

    def start(self, request_id: str, start: Start, listener: Listener) -> None:
        self._listeners[request_id] = listener
        self._used.set()
        self.send(Command(request_id, start=start))

    def send(self, command: Command) -> None:
        self._outbox.put(to_proto(pod_pb2.Command, command))

    def release(self, request_id: str) -> None:
        del self._listeners[request_id]
        self.send(Command(request_id, release=True))

    def fail(self, loss: Loss) -> None:
        for listener in list(self._listeners.values()):
            listener(loss)

    async def run(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> str:
        await self._used.wait()
        call = pod_pb2_grpc.DecodeStub(channel).Serve(aiter(self._outbox), metadata=metadata)
        try:
            async for message in call:
                if message is None:  # gRPC yields None for a message that it can't parse
                    return "it sent a damaged message"
                for output in message.outputs:
                    if listener := self._listeners.get(output.request_id):
                        listener(_read_output(output))
        except grpc.aio.AioRpcError as error:
            return rpc.describe(error)
        finally:
            call.cancel()
            self._outbox.close()
        return "it closed the stream"


def _read_output(message: pod_pb2.Output) -> Output:
    """Nearly every output is a bare token, which this reads in half the time that `from_proto` takes."""
    token = message.token
    if not message.HasField("token") or token.HasField("logprobs") or token.finish_reason:
        return from_proto(Output, message)
    bare = Token(token.choice, token.token_id, None, None, token.drafted, token.accepted, token.routes)
    return Output(message.request_id, bare)
