"""An OTLP receiver on loopback, over gRPC and HTTP, from OpenTelemetry's own protocol stubs."""

import contextlib
from types import SimpleNamespace

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from kvrelay_core import http


def _plain(value):
    kind = value.WhichOneof("value")
    return (
        [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def _attributes(message):
    return {each.key: _plain(each.value) for each in message.attributes}


class Receiver(contextlib.AsyncExitStack, services.TraceServiceServicer):
    async def __aenter__(self):
        self.spans, self.data, self.headers = [], b"", {}
        server = grpc.aio.server()
        services.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        self.push_async_callback(server.stop, None)
        app = web.Application()
        app.router.add_post("/v1/traces", self._post)
        address = await self.enter_async_context(http.listen(app, "127.0.0.1", 0))
        self.endpoints = {"grpc": f"http://127.0.0.1:{port}", "http/protobuf": f"http://{address}"}
        return self

    async def Export(self, request, context):
        return self._take(request, dict(context.invocation_metadata()))

    async def _post(self, request):
        reply = self._take(pb.ExportTraceServiceRequest.FromString(await request.read()), request.headers)
        return web.Response(body=reply.SerializeToString(), content_type="application/x-protobuf")

    def _take(self, request, headers):
        self.data, self.headers = self.data + request.SerializeToString(), headers
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=_attributes(span),
                resource=_attributes(group.resource),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return pb.ExportTraceServiceResponse()

    def children(self, parent_id):
        return sorted((span for span in self.spans if span.parent == parent_id), key=lambda span: span.start)
