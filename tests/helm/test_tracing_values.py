"""The values for OpenTelemetry and the log level."""

from support.chart_parts import MODEL, ROLES, container, parsed, refusal
from support.charts import render


def variables(objects, role):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container(objects, role)["env"]}


def test_only_routers_trace_and_every_role_logs_at_the_level():
    tracing = {"endpoint": "http://$(NODE_IP):4318", "protocol": "http/protobuf", "sampleRatio": 0}
    objects = render(
        values=MODEL | {"tracing": tracing | {"headers": {"secret": "otlp"}}, "logLevel": "debug"}
    )
    found = variables(objects, "router")
    assert (
        found.items()
        >= {
            "OTEL_SERVICE_NAME": "kvrelay",
            "OTEL_EXPORTER_OTLP_ENDPOINT": "http://$(NODE_IP):4318",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS": {"secretKeyRef": {"name": "otlp", "key": "headers"}},
            "OTEL_RESOURCE_ATTRIBUTES": "k8s.namespace.name=llm,k8s.pod.name=$(POD_NAME)",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0",
        }.items()
    )
    # The kubelet expands only the variables that come earlier.
    order = list(found).index
    assert order("NODE_IP") < order("OTEL_EXPORTER_OTLP_ENDPOINT")
    assert order("POD_NAME") < order("OTEL_RESOURCE_ATTRIBUTES")
    assert [parsed(objects, role)["--log-level"] for role in ROLES] == ["debug"] * 3

    untraced = render(values=MODEL | {"logLevel": "debug"})
    for role in ("prefill", "decode"):  # or a change of collector would reload every model
        assert container(objects, role) == container(untraced, role)


def test_only_an_endpoint_turns_tracing_on_and_it_needs_a_scheme():
    found = variables(render(values=MODEL | {"tracing": {"serviceName": "a"}}), "router")
    assert not [name for name in found if name.startswith("OTEL")]
    assert "/tracing/endpoint" in refusal(MODEL | {"tracing": {"endpoint": "collector:4317"}})
