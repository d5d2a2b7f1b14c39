"""The values for OpenTelemetry and the log level."""

from support.chart_parts import MODEL, ROLES, container, parsed, refusal
from support.charts import render


def variables(objects, role):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container(objects, role)["env"]}


def test_every_role_traces_under_a_name_of_its_own_and_logs_at_the_level():
    tracing = {"endpoint": "http://$(NODE_IP):4318", "protocol": "http/protobuf", "sampleRatio": 0}
    own = {"env": [{"name": "OTEL_SERVICE_NAME", "value": "mine"}]}
    objects = render(
        values=MODEL
        | {"tracing": tracing | {"headers": {"secret": "otlp"}}, "logLevel": "debug", "decode": own}
    )
    names = [variables(objects, role)["OTEL_SERVICE_NAME"] for role in ROLES]
    assert names == ["kvrelay-router", "kvrelay-prefill", "mine"]
    for role in ROLES:
        found = variables(objects, role)
        assert (
            found.items()
            >= {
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
        assert parsed(objects, role)["--log-level"] == "debug"


def test_only_an_endpoint_turns_tracing_on_and_it_needs_a_scheme():
    found = variables(render(values=MODEL | {"tracing": {"serviceName": "a"}}), "router")
    assert not [name for name in found if name.startswith("OTEL")]
    assert "/tracing/endpoint" in refusal(MODEL | {"tracing": {"endpoint": "collector:4317"}})
