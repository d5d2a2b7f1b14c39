"""Installs, upgrades and removes each example on a real kube-apiserver. No pod runs there."""

import json
import ssl
import urllib.error
import urllib.request

import pytest
import trustme
import yaml

from support.charts import CHART, EXAMPLES, helm
from support.processes import Processes, free_port, has_ended, program, wait_until

# Stand-ins that take any fields, for the kinds that other projects define.
CUSTOM_KINDS = {
    "monitoring.coreos.com": ["ServiceMonitor", "PrometheusRule"],
    "gateway.networking.k8s.io": ["HTTPRoute", "GRPCRoute"],
}


class ApiServer:
    def __init__(self, processes, folder):
        authority, etcd, peer = trustme.CA(), *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        certificate, port = authority.issue_cert("127.0.0.1"), free_port()
        certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        certificate.private_key_pem.write_to_path(folder / "key.pem")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
        processes.start_other(
            program("etcd"),
            *(f"--{name}-client-urls={etcd}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls={peer}" for name in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peer}",
        )
        self.process = processes.start_other(
            program("kube-apiserver"),
            *(f"--etcd-servers={etcd}", f"--secure-port={port}", "--endpoint-reconciler-type=none"),
            *(
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--service-cluster-ip-range=10.0.0.0/24",
            ),
            *("--tls-cert-file=cert.pem", "--tls-private-key-file=key.pem", "--token-auth-file=tokens.csv"),
            *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
            "--service-account-issuer=test",
        )
        self._url = f"https://127.0.0.1:{port}"
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=folder / "ca.pem"))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        (folder / "kubeconfig").touch(0o600)
        self.flags = [
            f"--kube-apiserver={self._url}",
            "--kube-token=token",
            f"--kube-ca-file={folder / 'ca.pem'}",
        ]
        self.flags.append(f"--kubeconfig={folder / 'kubeconfig'}")

    def call(self, path, body=None):
        """The status and the text."""
        headers = {"Authorization": "Bearer token", "Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError as error:
            assert not has_ended(self.process), self.process.log()[-3000:]
            return 0, str(error)

    def create(self, path, body):
        status, text = self.call(path, body)
        assert status == 201, text

    def items(self, path):
        return {each["metadata"]["name"]: each for each in json.loads(self.call(path)[1])["items"]}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Processes(folder := tmp_path_factory.mktemp("cluster")) as processes:
        api = ApiServer(processes, folder)
        wait_until(lambda: api.call("/readyz")[0] == 200)
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for group, kind in ((group, kind) for group, kinds in CUSTOM_KINDS.items() for kind in kinds):
            plural, versions = (
                f"{kind.lower()}s",
                [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            )
            metadata = {
                "name": f"{plural}.{group}",
                "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
            }
            spec = {
                "group": group,
                "names": {"kind": kind, "plural": plural},
                "scope": "Namespaced",
                "versions": versions,
            }
            api.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                {"metadata": metadata, "spec": spec},
            )
            wait_until(lambda group=group, plural=plural: plural in api.call(f"/apis/{group}/v1")[1])
        yield api


@pytest.mark.parametrize("example", [None, *EXAMPLES], ids=lambda path: path.stem if path else "defaults")
def test_install_upgrade_and_uninstall_where_restricted_is_enforced(api, example):
    namespace = example.stem if example else "defaults"
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": level}})
    core, apps = (f"/{group}/namespaces/{namespace}" for group in ("api/v1", "apis/apps/v1"))
    api.create(f"{core}/serviceaccounts", {"metadata": {"name": "default"}})
    values = [CHART, "--values", example] if example else [CHART, "--set=model=a/b"]

    def run(*command):
        done = helm(*command, f"--namespace={namespace}", *api.flags)
        assert (done.returncode, done.stderr) == (0, "")  # the server's warnings would be there
        return done.stdout

    assert "port-forward service/kvrelay 8000:8000" in run("install", "kvrelay", *values)
    secret = api.items(f"{core}/secrets")["kvrelay-pods"]["data"]
    templates = [each["spec"]["template"] for each in api.items(f"{apps}/deployments").values()]
    assert len(templates) == (2 if namespace == "colocated" else 3)
    for pod in [*templates, yaml.safe_load(run("get", "hooks", "kvrelay"))]:
        pod["metadata"]["name"] = "trial"
        api.create(f"{core}/pods?dryRun=All", pod)
        del pod["spec"]["securityContext"]
        assert "violates PodSecurity" in api.call(f"{core}/pods?dryRun=All", pod)[1]

    run("upgrade", "kvrelay", *values, "--set=image.tag=next,router.replicas=3")
    router = api.items(f"{apps}/deployments")["kvrelay-router"]["spec"]
    assert (router["replicas"], router["template"]["spec"]["containers"][0]["image"]) == (3, "kvrelay:next")
    assert api.items(f"{core}/secrets")["kvrelay-pods"]["data"] == secret
    run("upgrade", "kvrelay", *values, "--set=decode.autoscaling.enabled=false,decode.replicas=6")
    run("upgrade", "kvrelay", *values, "--set=decode.autoscaling.enabled=true")
    assert api.items(f"{apps}/deployments")["kvrelay-decode"]["spec"]["replicas"] == 6
    run("uninstall", "kvrelay")
    assert [api.items(path) for path in (f"{apps}/deployments", f"{core}/services", f"{core}/secrets")] == [
        {}
    ] * 3
