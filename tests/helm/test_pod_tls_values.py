"""The values for mutual TLS. test_rendered_pods.py runs pods with them."""

import pytest

from support.chart_parts import MODEL, ROLES, container, mounted, parsed, refusal
from support.charts import render
from support.crd_schemas import schema_faults

ISSUER = {"name": "inner", "kind": "ClusterIssuer"}


@pytest.fixture(scope="module")
def issued():
    return render(
        values=MODEL | {"podTls": {"issuerRef": ISSUER, "duration": "24h"}, "commonLabels": {"a": "b"}}
    )


def test_an_issuer_is_asked_for_a_certificate_that_serves_both_ends(issued):
    certificate = issued["Certificate", "kvrelay-pod-tls"]
    assert schema_faults([certificate]) == []
    spec = certificate["spec"]
    assert (spec["issuerRef"], spec["duration"], spec["dnsNames"]) == (ISSUER, "24h", ["kvrelay-pod"])
    assert {"server auth", "client auth"} <= {*spec["usages"]}
    for role in ROLES:
        mount, volume = mounted(issued, role, "/podtls")
        assert "subPath" not in mount  # which the kubelet would never refresh
        assert volume["secret"]["secretName"] == spec["secretName"]


def test_every_role_gets_the_files_and_no_probe_needs_a_certificate(issued):
    for role in ROLES:
        flags = parsed(issued, role)
        files = [str(flags[f"--pod-tls-{part}"]) for part in ("cert", "key", "ca")]
        assert files == ["/podtls/tls.crt", "/podtls/tls.key", "/podtls/ca.crt"]
    for role in ("prefill", "decode"):
        probes = [
            container(issued, role)[f"{kind}Probe"]["httpGet"]
            for kind in ("startup", "liveness", "readiness")
        ]
        assert probes == [
            {"port": 8000, "path": path, "scheme": "HTTP"} for path in ("/health", "/health", "/ready")
        ]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"podTls": {"secret": "a", "issuerRef": ISSUER}}, "not both"),
        ({"podTls": {"secret": "a", "duration": "1h"}}, "need podTls.issuerRef"),
        ({"podTls": {"issuerRef": {"kind": "Issuer"}}}, "/podTls/issuerRef"),
        ({"podArgs": ["--pod-tls-ca=/ca"]}, "podArgs: set podTls"),
        ({"router": {"args": ["--tls-cert=/own/tls.crt"]}}, "router.args: set tls.secret"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, words):
    assert words in refusal(MODEL | values)
