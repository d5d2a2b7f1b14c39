"""The Decode service: a router's commands come in on one stream, and all its tokens go out on it."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from decode_service.grammars import Grammars, new_pool
from decode_service.request import Request, RouterPolicy, Shared
from kvrelay_core import rpc
from kvrelay_core.grammar_processes.pool import GrammarPool
from kvrelay_core.request import Command, Failure, Output
from kvrelay_core.routed_experts import in_messages
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from kvtransfer.receiver import Channels
from kvtransfer.transport import Transport
from pod_engine.serving.pod import Pod


class DecodeServicer(pod_pb2_grpc.DecodeServicer):
    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    async def Serve(  # type: ignore[override]
        self, commands: AsyncIterator[pod_pb2.Command], context: rpc.Context
    ) -> None:
        # If the first write carried them, a call that ends during that write would send them twice.
        await context.send_initial_metadata(())
        caller = _Caller(self._shared)
        writing = asyncio.create_task(_write(caller.outputs, context))
        try:
            async for message in commands:
                caller.obey(from_proto(Command, message))
        finally:
            writing.cancel()
            for request in caller.requests.values():
                request.release()


class _Caller:
    """What one router has on this pod, for as long as its stream lasts."""

    def __init__(self, shared: Shared) -> None:
        self.requests: dict[str, Request] = {}
        self.outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._shared = shared
        self._policy = RouterPolicy()

    def obey(self, command: Command) -> None:
        request_id, requests, emit = command.request_id, self.requests, self.outputs.put_nowait
        if command.start and request_id in requests:
            failure = Failure(f"request id {request_id} is already in use on this pod", invalid=True)
            emit(Output(request_id, failure=failure))
        elif command.start:
            self._policy.revise(command.start.chunk_policy)
            requests[request_id] = Request(self._shared, request_id, command.start, self._policy, emit)
        elif command.chunk_policy:
            self._policy.revise(command.chunk_policy)
        elif request_id not in requests:
            return
        elif command.stop_choice is not None:
            requests[request_id].stop_choice(command.stop_choice)
        elif command.release:
            requests.pop(request_id).release()


async def _write(outputs: asyncio.Queue[Output], context: rpc.Context) -> None:
    """A step's outputs are all queued before this task wakes, so they share a message."""
    while True:
        batch = [await outputs.get()]
        batch += (outputs.get_nowait() for _ in range(outputs.qsize()))
        for group in in_messages(batch, lambda output: len(output.routes.data) if output.routes else 0):
            message = pod_pb2.Outputs(outputs=[to_proto(pod_pb2.Output, output) for output in group])
            if not await rpc.try_write(context, message):
                return


def add_service(
    pod: Pod,
    server: grpc.aio.Server,
    transport: Transport,
    dialer: rpc.Dialer,
    pool: GrammarPool | None = None,
) -> str:
    grammars = Grammars(pod, pool or new_pool(pod.checkpoint))
    shared = Shared(pod, transport, Channels(dialer), grammars)
    pod_pb2_grpc.add_DecodeServicer_to_server(DecodeServicer(shared), server)
    return str(pod_pb2.DESCRIPTOR.services_by_name["Decode"].full_name)
