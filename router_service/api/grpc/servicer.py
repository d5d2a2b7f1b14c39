"""The public kvrelay.v1.Inference service: translates between protobuf and the router."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import grpc

from kvrelay_core import rpc
from kvrelay_core.api import Chat, Delta, Sampling
from kvrelay_core.routed_experts import in_messages, pieces
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import inference_pb2 as pb
from router_service.api.grpc.calls import errors_as_status, origin_of, parse
from router_service.request.served_model import Prompt, check_lengths, check_messages
from router_service.router import Router


def add_service(router: Router, server: grpc.aio.Server) -> str:
    name = str(pb.DESCRIPTOR.services_by_name["Inference"].full_name)

    async def generate(data: bytes, context: rpc.Context) -> None:
        origin = origin_of(context, "grpc", f"{name}/Generate")
        async with errors_as_status(context):
            with router.admit(origin):
                prompt, sampling, accepts_batches = await router.workers.read(data, _read_request)
                answer = await router.accept(prompt, sampling)
                async with contextlib.aclosing(router.generate_batches(answer, origin)) as batches:
                    async for deltas in batches:
                        for response in _responses(deltas, accepts_batches=accepts_batches):
                            if not await rpc.try_write(context, response.SerializeToString()):
                                return

    async def tokenize(data: bytes, context: rpc.Context) -> bytes:
        async with errors_as_status(context):
            with router.admit(origin_of(context, "grpc", f"{name}/Tokenize")):
                token_ids = await router.tokenize(*await router.workers.read(data, _read_tokenize_request))
                return pb.TokenizeResponse(token_ids=token_ids).SerializeToString()

    async def get_model_info(data: bytes, context: rpc.Context) -> bytes:
        return to_proto(pb.ModelInfo, router.model_info()).SerializeToString()

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate),
        "Tokenize": grpc.unary_unary_rpc_method_handler(tokenize),
        "GetModelInfo": grpc.unary_unary_rpc_method_handler(get_model_info),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    return name


def _responses(deltas: list[Delta], *, accepts_batches: bool) -> Iterator[pb.GenerateResponse]:
    for group in in_messages(_cut_routes(deltas), lambda delta: len(delta.routed_experts)):
        responses = [to_proto(pb.GenerateResponse, delta) for delta in group]
        if accepts_batches:
            responses[0].following.extend(responses[1:])
            del responses[1:]
        yield from responses


def _cut_routes(deltas: list[Delta]) -> Iterator[Delta]:
    """The last piece stays with the choice's last delta."""
    for delta in deltas:
        if delta.routed_experts:
            *earlier, last = pieces(delta.routed_experts)
            yield from (Delta(index=delta.index, routed_experts=piece) for piece in earlier)
            yield replace(delta, routed_experts=last)
        else:
            yield delta


def _read_request(data: bytes) -> tuple[Prompt, Sampling, bool]:
    request = parse(pb.GenerateRequest, data)
    prompt = request.token_ids.ids if request.HasField("token_ids") else _text_or_chat(request)
    return prompt, _sampling(request.sampling), request.accepts_batches


def _read_tokenize_request(data: bytes) -> tuple[str | Chat, bool | None]:
    request = parse(pb.TokenizeRequest, data)
    return _text_or_chat(request), request.add_special_tokens if request.HasField(
        "add_special_tokens"
    ) else None


def _sampling(given: pb.Sampling) -> Sampling:
    check_lengths(
        logit_bias=given.logit_bias, stop_token_ids=given.stop_token_ids, stop=given.stop, choice=given.choice
    )
    return from_proto(Sampling, given)


def _text_or_chat(request: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if not request.HasField("chat"):
        return request.text
    check_messages(request.chat.messages)
    check_lengths(tools=request.chat.tools, allowed_tools=request.chat.allowed_tools)
    return from_proto(Chat, request.chat)
