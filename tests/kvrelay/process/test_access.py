"""Keys, secrets and TLS, with real processes and real clients."""

import json
import ssl
import urllib.error
import urllib.request

import grpc
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from playwright.sync_api import expect, sync_playwright
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from kvrelay import Client, RequestError, Sampling
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from support.certificates import Secret, issue, pod_channel
from support.checkpoints import copy_with, random_prompt
from support.engine import load
from support.processes import Processes, program

SHORT = Sampling(max_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def secured(tiny, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    with Processes(folder) as processes:
        among_pods = Secret(folder, issue(trustme.CA(), names=["pods.example"]))
        flags = ["--tls-cert=cert.pem", "--tls-key=key.pem", *among_pods.flags, "--pod-tls-name=pods.example"]
        server = processes.start("serve", tiny, *flags, env={"KVRELAY_API_KEY": "old-key,new-key"})
        server.ca, server.run, server.pod_files = folder / "ca.pem", processes.run, among_pods.files
        server.address()
        yield server


def fetch(server, path, body=None, **headers):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=server.ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    try:
        with opener.open(urllib.request.Request(server.url() + path, body, headers)) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def secure_channel(server, options=None):
    return grpc.secure_channel(
        server.address(), grpc.ssl_channel_credentials(server.ca.read_bytes()), options
    )


def test_grpc_needs_tls_and_one_of_the_keys_except_for_health(secured):
    for key in ("old-key", "new-key"):
        with Client(secured.address(), api_key=key, tls=secured.ca) as client:
            assert client.generate(random_prompt(99, key), SHORT).trace.placement == "remote"
    refusals = [(None, secured.ca, "UNAUTHENTICATED"), ("old-ke", secured.ca, "UNAUTHENTICATED")]
    for key, tls, code in [*refusals, ("old-key", False, "UNAVAILABLE"), ("old-key", True, "UNAVAILABLE")]:
        with Client(secured.address(), api_key=key, tls=tls) as client:
            for call in (
                client.model_info,
                lambda: client.tokenize("a"),
                lambda: client.generate("a", SHORT),
            ):
                with pytest.raises(RequestError) as caught:
                    call()
                assert caught.value.code.name == code
    with secure_channel(secured) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        vllm = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        assert vllm.HealthCheck(vllm_engine_pb2.HealthCheckRequest()).healthy
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            vllm.GetModelInfo(vllm_engine_pb2.GetModelInfoRequest())
    assert "-key" not in secured.log()


def test_http_needs_a_key_except_for_probes_and_metrics(secured):
    for path in ("/healthz", "/readyz", "/health", "/metrics"):
        assert fetch(secured, path)[0] == 200
    for path in ("/", "/status", "/page/state", "/v1/models", "/healthz/../status", "/nothing"):
        assert fetch(secured, path, Authorization="Bearer \xe9")[0] == fetch(secured, path)[0] == 401
    assert fetch(secured, "/status", Authorization="bearer new-key")[0] == 200

    def complete(key):
        http = openai.DefaultHttpxClient(
            verify=ssl.create_default_context(cafile=secured.ca), trust_env=False
        )
        with openai.OpenAI(base_url=secured.url() + "/v1", api_key=key, http_client=http) as client:
            return client.completions.create(model="", prompt="a", max_tokens=1)

    assert complete("new-key").usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as caught:
        complete("wrong")
    assert caught.value.code == "invalid_api_key"


@pytest.mark.slow
def test_a_browser_logs_in_with_the_key_and_another_sites_form_cannot_use_that(secured):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--no-proxy-server"])
        login = {"username": "anyone", "password": "new-key"}
        page = browser.new_page(http_credentials=login, ignore_https_errors=True)
        page.goto(secured.url())
        expect(page.locator("#state")).to_have_text("ready", timeout=30_000)
        page.fill("textarea", "Hello")
        page.click("button[name=send]")
        expect(page.locator("#trace")).to_contain_text("First token", timeout=30_000)
    basic = {"Authorization": "Basic eDpuZXcta2V5", "Content-Type": "text/plain"}
    assert fetch(secured, "/v1/completions", b'{"prompt": "a"}', **basic)[0] == 401


def test_the_commands_take_the_key_and_the_authority(secured):
    for command in (
        ["generate", "--max-tokens=1", "--address", secured.address(), "a"],
        ["status", "--url", secured.url()],
    ):
        assert secured.run(*command, "--tls-ca=ca.pem", "--api-key=new-key").returncode == 0
        assert "missing or wrong (--api-key)" in secured.run(*command, "--tls-ca=ca.pem").stderr


def test_the_pods_of_serve_have_a_secret_that_no_command_line_shows(secured):
    pods = json.loads(fetch(secured, "/status", Authorization="Bearer new-key")[1])["pods"]
    for pod in pods:
        with pod_channel(pod["address"], secured.pod_files, "pods.example") as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
            for call in (
                pod_pb2_grpc.PodStub(channel).Watch(pod_pb2.WatchRequest()),
                pod_pb2_grpc.DecodeStub(channel).Serve(iter([])),
                pod_pb2_grpc.PrefillStub(channel).Lease(iter([])),
            ):
                assert call.code() is grpc.StatusCode.UNAUTHENTICATED
    assert not any(
        pod.environ()["KVRELAY_POD_SECRET"] in " ".join(pod.cmdline()) for pod in secured.children()
    )


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"KVRELAY_API_KEY": ""}, "not empty"),
        (["--pod-secret=a b"], {}, "no spaces"),
        (["--tls-cert=cert.pem"], {}, "need each other"),
        (["--tls-cert=cert.pem", "--tls-key=ca.pem"], {}, "belong together"),
        (["--tls-cert=none.pem", "--tls-key=key.pem"], {}, "No such file"),
    ],
)
def test_a_setting_that_would_leave_the_door_open_is_refused(secured, tiny, flags, env, words):
    done = secured.run("serve", tiny, *flags, env=env | {"COLUMNS": "200"})
    assert (done.returncode > 0, words in done.stderr, "Traceback" in done.stderr) == (True, True, False)


def test_no_code_from_a_checkpoint_runs(tiny, tmp_path):
    folder = copy_with(
        tiny, tmp_path / "model", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    load(folder)
    assert not (tmp_path / "ran").exists()
