"""The public kvrelay.v1.Inference service: translates between protobuf and the router."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from kvrelay_core import rpc
from kvrelay_core.api import Sampling
from kvrelay_core.errors import GenerationError, InvalidRequestError, UnavailableError
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import inference_pb2 as pb
from kvrelay_protos.v1 import inference_pb2_grpc
from router_service.router import Router
from router_service.served_model import Chat

_STATUS_CODES = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
}


class InferenceServicer(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:  # type: ignore[override]
        prompt = request.token_ids.ids if request.HasField("token_ids") else _text_or_chat(request)
        deltas = self._router.generate(prompt, from_proto(Sampling, request.sampling))
        async with _errors_as_status(context), contextlib.aclosing(deltas):
            async for delta in deltas:
                if not await rpc.try_write(context, to_proto(pb.GenerateResponse, delta)):
                    return

    async def Tokenize(self, request: pb.TokenizeRequest, context: rpc.Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            return pb.TokenizeResponse(token_ids=await self._router.tokenize(_text_or_chat(request)))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: rpc.Context) -> pb.ModelInfo:
        return to_proto(pb.ModelInfo, self._router.model_info())


def add_service(router: Router, server: grpc.aio.Server) -> str:
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceServicer(router), server)
    return str(pb.DESCRIPTOR.services_by_name["Inference"].full_name)


def _text_or_chat(request: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if request.HasField("chat"):
        return Chat([{"role": message.role, "content": message.content} for message in request.chat.messages])
    return request.text


@contextlib.asynccontextmanager
async def _errors_as_status(context: rpc.Context) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_STATUS_CODES) as error:
        await context.abort(_STATUS_CODES[type(error)], str(error)[:2000])  # it travels as a header
