"""The public kvrelay.v1.Inference service: translates between protobuf and the router."""

import contextlib
from collections.abc import AsyncIterator, Sized
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvrelay_core import rpc
from kvrelay_core.api import Sampling
from kvrelay_core.errors import GenerationError, InvalidRequestError, UnavailableError
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import inference_pb2 as pb
from router_service.router import Router
from router_service.served_model import Chat

M = TypeVar("M", bound=Message)

_STATUS_CODES = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
}
# More than any vocabulary has. Copying a much longer list would hold up every stream.
_MAX_ENTRIES = 1 << 18


def add_service(router: Router, server: grpc.aio.Server) -> str:
    """The methods parse their own requests, because gRPC answers a malformed one with UNKNOWN."""

    async def generate(data: bytes, context: rpc.Context) -> None:
        async with _errors_as_status(context):
            request = _parse(pb.GenerateRequest, data)
            for name in ("logit_bias", "stop_token_ids", "stop"):
                _check_length(name, getattr(request.sampling, name))
            prompt = request.token_ids.ids if request.HasField("token_ids") else _text_or_chat(request)
            deltas = router.generate(prompt, from_proto(Sampling, request.sampling))
            async with contextlib.aclosing(deltas):
                async for delta in deltas:
                    response = to_proto(pb.GenerateResponse, delta)
                    if not await rpc.try_write(context, response.SerializeToString()):
                        return

    async def tokenize(data: bytes, context: rpc.Context) -> bytes:
        async with _errors_as_status(context):
            token_ids = await router.tokenize(_text_or_chat(_parse(pb.TokenizeRequest, data)))
            return pb.TokenizeResponse(token_ids=token_ids).SerializeToString()

    async def get_model_info(data: bytes, context: rpc.Context) -> bytes:
        return to_proto(pb.ModelInfo, router.model_info()).SerializeToString()

    name = str(pb.DESCRIPTOR.services_by_name["Inference"].full_name)
    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate),
        "Tokenize": grpc.unary_unary_rpc_method_handler(tokenize),
        "GetModelInfo": grpc.unary_unary_rpc_method_handler(get_model_info),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    return name


def _parse(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequestError(
            f"the request is malformed, or has text that is not UTF-8: {error}"
        ) from None


def _check_length(name: str, entries: Sized) -> None:
    if len(entries) > _MAX_ENTRIES:
        raise InvalidRequestError(f"{name} has {len(entries)} entries; no list may have over {_MAX_ENTRIES}")


def _text_or_chat(request: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if not request.HasField("chat"):
        return request.text
    _check_length("chat.messages", request.chat.messages)
    return Chat([{"role": message.role, "content": message.content} for message in request.chat.messages])


@contextlib.asynccontextmanager
async def _errors_as_status(context: rpc.Context) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_STATUS_CODES) as error:
        await context.abort(_STATUS_CODES[type(error)], str(error)[:2000])  # it travels as a header
