"""Makes an OpenTelemetry trace of each call: one server span, and under it a span for each phase.

Only the router exports. Pods report their phases as they go, so a pod that is killed loses no span.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from importlib import metadata

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.types import AttributeValue

from kvrelay_core.request import Phase
from router_service.request.answer import Answer
from router_service.request.origin import Origin
from router_service.request.timeline import PARTS_OF_AN_ATTEMPT
from router_service.request.tracing import Tracer

_CLOSE_WAIT_S = 2.0
_PARAMS = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")

_Attributes = dict[str, AttributeValue | None]


class OtlpTracer(Tracer):
    """The SDK reads the other OTEL_* variables: endpoint, headers, TLS, sampler, batching and resource."""

    def __init__(self, model_name: str, protocol: str) -> None:
        version = metadata.version("kvrelay")
        own = Resource.create({"service.name": "kvrelay", "service.version": version})
        resource = own.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = GrpcExporter() if protocol == "grpc" else HttpExporter()
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvrelay", version)
        self._model_name = model_name

    @contextlib.contextmanager
    def follow(self, origin: Origin) -> Iterator[None]:
        epoch_ns = time.time_ns() - time.monotonic_ns()
        span = self._tracer.start_span(
            origin.route,
            propagate.extract(origin.headers),
            trace.SpanKind.SERVER,
            start_time=_wall_ns(origin.arrival, epoch_ns),
        )
        origin.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        origin.wants_timeline = span.is_recording()
        try:
            yield
        finally:
            if span.is_recording():
                self._describe(span, origin)
                for answer in origin.answers:
                    self._add_phases(span, answer, epoch_ns)
            span.end(epoch_ns + time.monotonic_ns())

    def close(self) -> None:
        """The SDK would wait half a minute for a dead collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_WAIT_S)

    def _describe(self, span: trace.Span, origin: Origin) -> None:
        is_cut_short = not all(answer.finished for answer in origin.answers)
        outcome = origin.failure or ("cancelled" if is_cut_short else "finished")
        attributes: _Attributes = {
            "kvrelay.api": origin.api,
            "kvrelay.route": origin.route,
            "kvrelay.outcome": outcome,
            "kvrelay.request_id": origin.answers[0].id if origin.answers else origin.request_id,
            "error.type": None if outcome in ("finished", "cancelled") else outcome,
        }
        if origin.refusal:
            attributes["kvrelay.refusal.status"] = str(origin.refusal.status)
            attributes["kvrelay.refusal.field"] = origin.refusal.field
        if origin.answers:
            operation = "chat" if origin.answers[0].request.is_chat else "text_completion"
            attributes |= {"gen_ai.operation.name": operation, **self._gen_ai(origin)}
            span.update_name(f"{operation} {self._model_name}")
        span.set_attributes(_given(attributes))
        if outcome in ("unavailable", "failed"):  # a server span counts only the server's own faults
            span.set_status(trace.StatusCode.ERROR)

    def _gen_ai(self, origin: Origin) -> _Attributes:
        """Stop strings are left out, because they are the client's text."""
        answers, request = origin.answers, origin.answers[0].request
        usages = [answer.usage() for answer in answers]
        return {
            "gen_ai.provider.name": "kvrelay",
            "gen_ai.request.model": self._model_name,
            **{f"gen_ai.request.{name}": getattr(request.params, name) for name in _PARAMS},
            "gen_ai.request.top_k": float(request.params.top_k) or None,
            "gen_ai.request.choice.count": request.params.n,
            "gen_ai.response.model": self._model_name,
            "gen_ai.response.id": answers[0].id,
            "gen_ai.response.finish_reasons": [
                reason for answer in answers for _, reason in sorted(answer.finish_reasons.items())
            ],
            "gen_ai.response.time_to_first_chunk": origin.first_token_s,
            "gen_ai.usage.input_tokens": sum(usage.prompt_tokens for usage in usages),
            "gen_ai.usage.cache_read.input_tokens": sum(usage.cached_tokens for usage in usages),
            "gen_ai.usage.output_tokens": sum(usage.completion_tokens for usage in usages),
            "kvrelay.migrations": sum(answer.migrations for answer in answers),
        }

    def _add_phases(self, root: trace.Span, answer: Answer, epoch_ns: int) -> None:
        """Backwards, because an attempt ends after its parts."""
        attempt = root
        for phase in reversed([*answer.timeline.ended, *answer.timeline.open()]):
            span = self._tracer.start_span(
                phase.name,
                trace.set_span_in_context(attempt if phase.name in PARTS_OF_AN_ATTEMPT else root),
                attributes=_given(_about(phase) | {"kvrelay.request_id": answer.id}),
                start_time=_wall_ns(phase.start_s, epoch_ns),
            )
            if phase.failed:
                span.set_status(trace.Status(trace.StatusCode.ERROR, phase.note))
            span.end(_wall_ns(phase.end_s, epoch_ns))
            attempt = span if phase.name == "attempt" else attempt


def _about(phase: Phase) -> _Attributes:
    return {"kvrelay.pod": phase.pod, "kvrelay.tokens": phase.tokens or None, "kvrelay.note": phase.note}


def _given(attributes: _Attributes) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value is not None and value != ""}


def _wall_ns(monotonic_s: float, epoch_ns: int) -> int:
    return epoch_ns + int(1e9 * monotonic_s)
