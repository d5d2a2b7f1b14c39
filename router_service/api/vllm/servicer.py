"""The methods of vllm.grpc.engine.VllmEngine."""

import asyncio
import contextlib
import hashlib
import io
import json
import time
import zipfile
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import grpc
from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvrelay_core import rpc
from kvrelay_core.checkpoint import TEXT_FILES, Checkpoint
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.families import FAMILIES
from kvrelay_core.text_files import TEMPLATE_FILES
from router_service.api.grpc.calls import errors_as_status, metadata_value, origin_of, parse
from router_service.api.vllm.messages import PRIORITY_KEY, Responses, read_request
from router_service.fleet.survey import occupancy, survey
from router_service.request.origin import Origin
from router_service.router import Router

_ARCHIVE_CHUNK_BYTES = 1 << 20

_Outbox = asyncio.Queue[list[pb.GenerateResponse] | None]


class Servicer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._version = f"kvrelay {metadata.version('kvrelay')}"
        self._started = time.monotonic()
        self._last_request_time = 0.0
        self._running: dict[asyncio.Task[None], str] = {}  # with the id that its caller gave it

    def methods(self) -> "dict[str, grpc.RpcMethodHandler[bytes, bytes]]":
        return {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "GetTokenizer": grpc.unary_stream_rpc_method_handler(self._get_tokenizer),
            "Abort": _unary(pb.AbortRequest, self._abort),
            "HealthCheck": _unary(pb.HealthCheckRequest, self._health_check),
            "GetModelInfo": _unary(pb.GetModelInfoRequest, self._get_model_info),
            "GetServerInfo": _unary(pb.GetServerInfoRequest, self._get_server_info),
            "GetLoads": _unary(pb.GetLoadsRequest, self._get_loads),
        }

    async def _generate(self, data: bytes, context: rpc.Context) -> None:
        """The request runs in a task of its own, which Abort can cancel without breaking off a write."""
        self._last_request_time = time.time()
        async with errors_as_status(context):
            request = parse(pb.GenerateRequest, data)
            origin = origin_of(context, "vllm", "vllm.grpc.engine.VllmEngine/Generate", request.request_id)
            with self._router.admit(origin):
                await self._relay(request, origin, context)

    async def _relay(self, request: pb.GenerateRequest, origin: Origin, context: rpc.Context) -> None:
        outbox = _Outbox()
        task = asyncio.create_task(self._run(request, metadata_value(context, PRIORITY_KEY), origin, outbox))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        self._running[task] = request.request_id
        try:
            while (responses := await outbox.get()) is not None:
                for response in responses:
                    if not await rpc.try_write(context, response.SerializeToString()):
                        return
                outbox.task_done()
            if task.cancelled():  # it was aborted before the router had accepted it
                aborted = pb.GenerateResponse(complete={"finish_reason": "abort"})
                await rpc.try_write(context, aborted.SerializeToString())
            else:
                task.result()
        finally:
            task.cancel()
            del self._running[task]

    async def _run(
        self, request: pb.GenerateRequest, priority: str | None, origin: Origin, outbox: _Outbox
    ) -> None:
        router = self._router
        answer = await router.accept(*read_request(request, priority))
        responses = Responses(answer, router.model.info.eos_token_ids, stream=request.stream)
        try:
            async with contextlib.aclosing(router.generate_batches(answer, origin)) as batches:
                async for deltas in batches:
                    if ready := [response for delta in deltas for response in responses.add(delta)]:
                        outbox.put_nowait(ready)
                        await outbox.join()  # so that a client that doesn't read holds its request back
        except asyncio.CancelledError:
            outbox.put_nowait(responses.abort())

    async def _abort(self, request: pb.AbortRequest) -> Message:
        request_ids = set(request.request_ids)
        for task, request_id in self._running.items():
            if request_id in request_ids:
                task.cancel()
        return pb.AbortResponse()

    async def _health_check(self, request: pb.HealthCheckRequest) -> Message:
        ready = self._router.ready
        return pb.HealthCheckResponse(healthy=ready, message=self._router.state)

    async def _get_model_info(self, request: pb.GetModelInfoRequest) -> Message:
        info, checkpoint = self._router.model_info(), self._router.model.checkpoint
        defaults = {
            name: value for name, value in vars(info.defaults).items() if isinstance(value, int | float)
        }
        special_ids: dict[str, Any] = {
            name: value
            for name in ("pad_token_id", "bos_token_id")
            if type(value := checkpoint.config.get(name)) is int
        }
        return pb.GetModelInfoResponse(
            model_path=checkpoint.name,
            served_model_name=info.name,
            tokenizer_path=checkpoint.name,
            is_generation=True,
            max_context_length=info.context_length,
            max_req_input_len=info.context_length - 1,
            vocab_size=info.vocab_size,
            model_type=info.architecture,
            architectures=FAMILIES[info.architecture].architectures[:1],
            eos_token_ids=info.eos_token_ids,
            default_sampling_params_json=json.dumps(defaults),
            **special_ids,
        )

    async def _get_server_info(self, request: pb.GetServerInfoRequest) -> Message:
        identities = [pod.info.identity for pod in self._router.registry.ready("decode") if pod.info]
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=sum(
                len(pod.assignments) for pod in self._router.registry.pods if pod.role == "decode"
            ),
            last_receive_timestamp=self._last_request_time,
            uptime_seconds=time.monotonic() - self._started,
            data_parallel_size=1,
            block_size=identities[0].page_size if identities else 0,
            model_dtype=f"torch.{identities[0].dtype}" if identities else "",
            constrained_decoding_start="first_token",
        )

    async def _get_loads(self, request: pb.GetLoadsRequest) -> Message:
        if request.dp_rank:
            raise InvalidRequestError(f"dp_rank must be 0, not {request.dp_rank}: a deployment is one rank")
        readings = await survey(self._router.fleet.links)
        now = occupancy(readings)
        load = pb.SchedulerLoad(
            num_running_reqs=now.running,
            num_waiting_reqs=now.waiting,
            num_total_reqs=now.running + now.waiting,
            num_used_tokens=min(now.held_tokens, 2**31 - 1),
            max_total_num_tokens=min(now.total_tokens, 2**31 - 1),
            token_usage=now.usage,
            utilization=now.usage,
            num_waiting_uncached_tokens=sum(reading.load.backlog_tokens for reading in readings),
        )
        timestamp = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=timestamp, version=self._version, dp_rank_count=1, loads=[load])

    async def _get_tokenizer(self, data: bytes, context: rpc.Context) -> None:
        archive = await asyncio.to_thread(_zip_text_files, self._router.model.checkpoint)
        for start in range(0, len(archive), _ARCHIVE_CHUNK_BYTES):
            chunk = common_pb2.GetTokenizerChunk(data=archive[start : start + _ARCHIVE_CHUNK_BYTES])
            if start + _ARCHIVE_CHUNK_BYTES >= len(archive):
                chunk.sha256 = hashlib.sha256(archive).hexdigest()
            if not await rpc.try_write(context, chunk.SerializeToString()):
                return


def _unary(
    request_type: type[Message], method: Callable[[Any], Awaitable[Message]]
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(data: bytes, context: rpc.Context) -> bytes:
        async with errors_as_status(context):
            return (await method(parse(request_type, data))).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def _zip_text_files(checkpoint: Checkpoint) -> bytes:
    """The archive's entries carry no date, so every router gives the same bytes."""
    sources = {"tokenizer.json": checkpoint.tokenizer_files} | dict.fromkeys(
        TEMPLATE_FILES, checkpoint.template_files
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in TEXT_FILES:
            if (data := sources.get(name, checkpoint.files).read(name)) is not None:
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
