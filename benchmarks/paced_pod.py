"""A stand-in for a decode pod that sends tokens at a set rate, which a real one can't on a few cores."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import grpc
import uvloop

from kvrelay_core import rpc
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.report import Identity, Load, PodInfo, Report
from kvrelay_core.wire import to_proto
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc


@contextlib.contextmanager
def paced_pod(model: Path, step_seconds: float) -> Iterator[str]:
    """Yield the address of a process that gives each request one token in every step."""
    command = [sys.executable, "-m", __name__, str(model), str(step_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


class _Pod(pod_pb2_grpc.PodServicer, pod_pb2_grpc.DecodeServicer):
    def __init__(self, config_hash: str, step_seconds: float) -> None:
        self._info = PodInfo("decode", "paced", Identity(config_hash, "", "", 16, "", "", ""), 4096)
        self._step_seconds = step_seconds
        self._tokens_left: dict[str, int] = {}
        self._loads: asyncio.Queue[Load] = asyncio.Queue()

    async def GetLoad(self, request: object, context: rpc.Context) -> pod_pb2.Load:
        return pod_pb2.Load(running=len(self._tokens_left))

    async def Fetch(self, request: object, context: rpc.Context) -> None:  # type: ignore[override]
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "a paced pod has no pages")

    async def Watch(self, request: object, context: rpc.Context) -> AsyncIterator[pod_pb2.Report]:
        """As from a real pod, a report follows every step."""
        yield to_proto(pod_pb2.Report, Report(0, Load(), info=self._info))
        for number in itertools.count(1):
            yield to_proto(pod_pb2.Report, Report(number, await self._loads.get()))

    async def Serve(  # type: ignore[override]
        self, commands: AsyncIterator[pod_pb2.Command], context: rpc.Context
    ) -> None:
        stepping = asyncio.create_task(self._step(context))
        async for command in commands:
            if command.HasField("start"):
                self._tokens_left[command.request_id] = command.start.params.max_tokens
        stepping.cancel()

    async def _step(self, context: rpc.Context) -> None:
        started = time.monotonic()
        for step in itertools.count():
            await asyncio.sleep(started + step * self._step_seconds - time.monotonic())
            message = pod_pb2.Outputs()
            for request_id in list(self._tokens_left):
                token = message.outputs.add(request_id=request_id).token
                token.token_id = 64 + step % 26  # a letter
                self._tokens_left[request_id] -= 1
                if not self._tokens_left[request_id]:
                    token.finish_reason = "length"
                    del self._tokens_left[request_id]
            if message.outputs:
                self._loads.put_nowait(Load(running=len(self._tokens_left)))
                await context.write(message)


async def _serve(model: str, step_seconds: str) -> None:
    server = grpc.aio.server(options=[("grpc.http2.max_ping_strikes", 0)])
    pod = _Pod(open_checkpoint(model, weights=False).config_hash, float(step_seconds))
    pod_pb2_grpc.add_PodServicer_to_server(pod, server)
    pod_pb2_grpc.add_DecodeServicer_to_server(pod, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
