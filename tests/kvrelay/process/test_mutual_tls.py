"""A router and two pods as real processes, with TLS on every port that carries requests or pages."""

import json
import re
import signal
import ssl
import urllib.error
import urllib.request
from importlib import metadata
from itertools import accumulate
from types import SimpleNamespace

import grpc
import pytest
import trustme

from kvrelay import Client, Sampling
from kvrelay_core.rpc import Dialer
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from support.certificates import Secret, issue, pod_channel
from support.checkpoints import random_prompt
from support.metrics import Metrics
from support.processes import DIRECT, Processes, wait_until

SHORT = Sampling(max_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutual")
    secret, public = (Secret(folder, issue(trustme.CA())) for _ in range(2))
    flags = ["--http-port=0", "--threads=1", "--transfer=grpc", "--draft-tokens=0"]
    with Processes(folder) as processes:
        prefill, decode = (
            processes.start(role, tiny, *flags, *secret.flags) for role in ("prefill", "decode")
        )
        router = processes.start(
            "router",
            tiny,
            f"--prefill={prefill.address()}",
            f"--decode={decode.address()}",
            f"--tls-cert={public.cert}",
            f"--tls-key={public.key}",
            env={
                f"KVRELAY_POD_TLS_{part.upper()}": str(getattr(secret, part))
                for part in ("cert", "key", "ca")
            },
        )
        router.address()
        yield SimpleNamespace(prefill=prefill, decode=decode, router=router, secret=secret, public=public)


def outcomes(channel):
    """Of every method that a pod has, for a caller who knows the protocol."""
    given = {"metadata": Dialer().metadata, "timeout": 60}
    with channel:
        watch = pod_pb2_grpc.PodStub(channel).Watch(pod_pb2.WatchRequest(), **given)
        others = [
            pod_pb2_grpc.PodStub(channel).GetLoad.future(pod_pb2.GetLoadRequest(), **given),
            pod_pb2_grpc.PodStub(channel).Fetch(pod_pb2.FetchRequest(), **given),
            pod_pb2_grpc.DecodeStub(channel).Serve(iter([]), **given),
            pod_pb2_grpc.PrefillStub(channel).Lease(iter([]), **given),
        ]
        try:
            first = "OK" if next(watch).info.boot_id else "no info"
        except grpc.RpcError as error:
            first = error.code().name
        return {first, *(call.code().name for call in others)}


def pod_get(pod, path):
    try:
        with DIRECT.open(pod.logged(r"Metrics are at (\S+)/metrics\n")[1] + path) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def router_open(fleet, path, body=None):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=fleet.public.ca))
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(
        fleet.router.url() + path, body
    )


def test_every_pod_port_refuses_a_client_without_a_certificate_or_with_another_authoritys(fleet):
    ours = fleet.secret.files
    trusting = {"ca.crt": ours["ca.crt"]}
    for pod in (fleet.prefill, fleet.decode):
        address = pod.address()
        listening = {each.laddr.port for each in pod.net_connections() if each.status == "LISTEN"}
        assert listening == {int(address.split(":")[1]), int(pod.logged(r"http://[\d.]+:(\d+)/")[1])}
        assert pod_get(pod, "/v1/models")[0] == pod_get(pod, "/status")[0] == 404

        assert outcomes(grpc.insecure_channel(address)) == {"UNAVAILABLE"}
        assert outcomes(pod_channel(address, trusting)) == {"UNAVAILABLE"}
        assert outcomes(pod_channel(address, issue(trustme.CA()) | trusting)) == {"UNAVAILABLE"}
        admitted = outcomes(pod_channel(address, ours))
        assert {"OK"} <= admitted <= {"OK", "UNIMPLEMENTED", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}


def test_every_process_names_its_version_and_the_router_its_digests(fleet):
    build = {"version": metadata.version("kvrelay"), "pod_protocol": "2"}
    with router_open(fleet, "/metrics") as reply:
        of_router = Metrics(reply.read().decode())
    assert of_router("kvrelay_build_info", **build) == 1
    for role in ("prefill", "decode"):
        pod = getattr(fleet, role)
        assert Metrics(pod_get(pod, "/metrics")[1])("kvrelay_build_info", **build) == 1
        assert of_router("kvrelay_router_pod_info", address=pod.address(), role=role, **build) == 1
    digests = fleet.router.logged(r"tokenizer=(?P<tokenizer>\w{16}) chat_template=(?P<chat_template>\w{16})")
    assert of_router("kvrelay_router_model_info", **digests.groupdict()) == 1


def test_all_certificates_are_replaced_under_live_streams(fleet):
    old, endless = fleet.secret.files, {"max_tokens": 30_000, "ignore_eos": True}
    body = json.dumps({"prompt": "a", "stream": True} | endless).encode()
    with (
        Client(fleet.router.address(), tls=fleet.public.ca) as client,
        router_open(fleet, "/v1/completions", body) as over_http,
    ):
        over_grpc = client.stream(random_prompt(99), Sampling(**endless))
        next(over_grpc)
        for secret in (fleet.secret, fleet.public):
            secret.replace(issue(trustme.CA()))
        fleet.router.logged("Reloaded --tls-cert")
        for process in (fleet.prefill, fleet.decode, fleet.router):
            process.logged("Reloaded --pod-tls-cert")

        for pod in (fleet.prefill, fleet.decode):
            trusting = {"ca.crt": fleet.secret.files["ca.crt"]}
            assert outcomes(pod_channel(pod.address(), old | trusting)) == {"UNAVAILABLE"}
            assert "OK" in outcomes(pod_channel(pod.address(), fleet.secret.files))
        with Client(fleet.router.address(), tls=fleet.public.ca) as newcomer:
            assert newcomer.generate(random_prompt(99, 1), SHORT).trace.placement == "remote"
        router_open(fleet, "/readyz").close()  # it too trusts only the new authority

        # A stream yields more tokens than the pod had made so far.
        num_tokens = Metrics(pod_get(fleet.decode, "/metrics")[1])(
            "kvrelay_pod_generated_tokens_total", role="decode"
        )
        assert any(count > num_tokens for count in accumulate(len(each.token_ids) for each in over_grpc))
        assert b'"choices"' in over_http.readline()
        assert not re.search("api=openai|unreachable|Resuming|ERROR", fleet.router.log())  # none has ended

        # A pod's probes need no certificate. A new stream keeps this one draining.
        next(over_grpc := client.stream("a", Sampling(**endless)))
        assert [pod_get(fleet.decode, path)[0] for path in ("/health", "/ready")] == [200, 200]
        fleet.decode.send_signal(signal.SIGTERM)
        wait_until(lambda: pod_get(fleet.decode, "/ready") == (503, '{"status": "draining"}'))
        assert pod_get(fleet.decode, "/health")[0] == 200
