"""vLLM's gRPC contract, through which a gateway sees a whole deployment as one worker."""

import importlib.util

import grpc

from kvrelay_core import rpc
from router_service.router import Router

SERVICE = "vllm.grpc.engine.VllmEngine"


def add_service(router: Router, server: grpc.aio.Server) -> list[str]:
    """Return the service's name, unless its stubs are missing. Callers are then told how to get them."""
    if importlib.util.find_spec("smg_grpc_proto") is None:
        server.add_generic_rpc_handlers([_NotInstalled()])
        return []
    from router_service.api.vllm.servicer import Servicer

    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE, Servicer(router).methods())]
    )
    return [SERVICE]


class _NotInstalled(grpc.GenericRpcHandler):
    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes] | None":
        async def refuse(data: bytes, context: rpc.Context) -> None:
            reason = (
                f"{SERVICE} needs kvrelay's `vllm` extra on the router, which is the smg-grpc-proto package"
            )
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, reason)

        return (
            grpc.unary_stream_rpc_method_handler(refuse)
            if details.method.startswith(f"/{SERVICE}/")
            else None
        )
