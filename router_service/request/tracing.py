"""Turns tracing on if the standard OTEL_* variables ask for it. Only then is OpenTelemetry imported."""

import contextlib
import logging
import os
from collections.abc import Mapping

from kvrelay_core.errors import SetupError
from router_service.request.origin import Origin

_PROTOCOLS = ("grpc", "http/protobuf")
_GRPC_PORT = ":4317"  # the one that OTLP has registered

log = logging.getLogger(__name__)


class Tracer:
    """This one traces nothing."""

    def follow(self, origin: Origin) -> contextlib.AbstractContextManager[None]:
        """Around the whole handling of a call. It may set the origin's `trace_id` and `wants_timeline`."""
        return contextlib.nullcontext()

    def close(self) -> None:
        """Send the last spans, unless that takes long."""


def open_tracer(model_name: str) -> Tracer:
    if (protocol := wanted_protocol(os.environ)) is None:
        return Tracer()
    try:
        from router_service.request.spans import OtlpTracer

        tracer = OtlpTracer(model_name, protocol)
    except ModuleNotFoundError:  # it is no error, because a platform sets the variables for every container
        log.warning("Tracing is off: OTEL_* variables ask for it, but it needs pip install 'kvrelay[otel]'")
        return Tracer()
    except (ValueError, OSError) as error:
        raise SetupError(f"cannot trace with these OTEL_* variables: {error}") from None
    log.info("Sending traces by OTLP over %s", protocol)
    return tracer


def wanted_protocol(variables: Mapping[str, str]) -> str | None:
    """None if they leave tracing off."""

    def read(*names: str) -> tuple[str, str]:
        given = ((name, variables.get(name, "").strip().lower()) for name in names)
        return next(((name, value) for name, value in given if value), ("", ""))

    _, exporter = read("OTEL_TRACES_EXPORTER")
    _, endpoint = read("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    if read("OTEL_SDK_DISABLED")[1] == "true" or exporter == "none" or not (exporter or endpoint):
        return None
    if exporter not in ("", "otlp"):
        raise SetupError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter}")
    name, protocol = read("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", *_PROTOCOLS):
        raise SetupError(f"{name} must be {' or '.join(_PROTOCOLS)}, not {protocol}")
    return protocol or ("grpc" if endpoint.rstrip("/").endswith(_GRPC_PORT) else "http/protobuf")
