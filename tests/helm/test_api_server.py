"""Installs, upgrades and removes the chart on a real kube-apiserver. No pod runs there."""

import json
import ssl
import tarfile
import urllib.error
import urllib.request

import pytest
import trustme
import yaml

from support.chart_parts import MODEL, RELEASED, ROLES, umbrella
from support.charts import CHART, EXAMPLES, helm, selects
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

    def restricted_namespace(self, name):
        """Makes one, and returns a function that runs helm in it."""
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": level}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

        def run(*command, values=None):
            done = helm(*command, f"--namespace={name}", *self.flags, values=values)
            assert (done.returncode, done.stderr) == (0, "")  # the server's warnings would be there
            return done.stdout

        return run

    def deployments(self, namespace):
        return self.items(f"/apis/apps/v1/namespaces/{namespace}/deployments")

    def identities(self, namespace):
        """What an upgrade must keep, of each object that clients or pods depend on."""
        found = {("Deployment", name): each for name, each in self.deployments(namespace).items()}
        for kind in ("services", "secrets"):
            listed = self.items(f"/api/v1/namespaces/{namespace}/{kind}?labelSelector=owner!=helm")
            found |= {(kind, name): each for name, each in listed.items()}
        return {
            key: (each["metadata"]["uid"], each.get("data") or each["spec"]["selector"])
            for key, each in found.items()
        }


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
    run = api.restricted_namespace(namespace)
    core, apps = (f"/{group}/namespaces/{namespace}" for group in ("api/v1", "apis/apps/v1"))
    values = [CHART, "--values", example] if example else [CHART, "--set=model=a/b"]

    assert "port-forward service/kvrelay 8000:8000" in run("install", "kvrelay", *values)
    secret = api.items(f"{core}/secrets")["kvrelay-pods"]["data"]
    templates = [each["spec"]["template"] for each in api.items(f"{apps}/deployments").values()]
    assert len(templates) == (2 if namespace == "colocated" else 3)
    for pod in [*templates, yaml.safe_load(run("get", "hooks", "kvrelay"))]:
        pod["metadata"]["name"] = "trial"
        api.create(f"{core}/pods?dryRun=All", pod)
        del pod["spec"]["securityContext"]
        assert "violates PodSecurity" in api.call(f"{core}/pods?dryRun=All", pod)[1]

    run(
        "upgrade",
        "kvrelay",
        *values,
        "--set=image.tag=next,router.replicas=3,router.autoscaling.enabled=false",
    )
    router = api.items(f"{apps}/deployments")["kvrelay-router"]["spec"]
    image = router["template"]["spec"]["containers"][0]["image"]
    assert (router["replicas"], image.rpartition("/")[2]) == (3, "kvrelay:next")
    assert api.items(f"{core}/secrets")["kvrelay-pods"]["data"] == secret
    if namespace in ("defaults", "cpu"):  # installed without an autoscaler, and with one
        run("upgrade", "kvrelay", *values, "--set=decode.autoscaling.enabled=false,decode.replicas=6")
        run("upgrade", "kvrelay", *values, "--set=decode.autoscaling.enabled=true")
        assert api.items(f"{apps}/deployments")["kvrelay-decode"]["spec"]["replicas"] == 6
    run("uninstall", "kvrelay")
    assert [api.items(path) for path in (f"{apps}/deployments", f"{core}/services", f"{core}/secrets")] == [
        {}
    ] * 3


def test_two_aliased_copies_install_together_and_one_leaves_alone(api, tmp_path):
    run, chart = api.restricted_namespace("two"), umbrella(tmp_path, "chat", "code")
    example = yaml.safe_load((CHART / "examples/cpu.yaml").read_text())
    service = {"type": "NodePort", "httpNodePort": 30080, "externalTrafficPolicy": "Local"}
    values = {"chat": example, "code": example | {"service": service, "grpcIngress": {"enabled": True}}}
    run("install", "shop", chart, values=values)
    deployments, before = api.deployments("two"), api.identities("two")
    pods = {name: each["spec"]["template"]["metadata"]["labels"] for name, each in deployments.items()}
    reached = {
        name: [pod for pod, labels in pods.items() if selects(each["spec"]["selector"], labels)]
        for name, each in api.items("/api/v1/namespaces/two/services").items()
    }
    assert reached == {
        f"shop-{alias}-{role}".removesuffix("-router"): [f"shop-{alias}-{role}"]
        for alias in values
        for role in ROLES
    }
    assert before["secrets", "shop-chat-pods"][1] != before["secrets", "shop-code-pods"][1]

    run("upgrade", "shop", chart, "--set=code.enabled=false", values=values)
    assert api.identities("two") == {key: each for key, each in before.items() if "-chat" in key[1]}


def test_the_released_chart_upgrades_with_its_own_values_and_restarts_no_pod(api):
    with tarfile.open(RELEASED) as archive:
        defaults, *examples = (
            yaml.safe_load(archive.extractfile(f"kvrelay/{name}.yaml"))
            for name in ("values", "examples/gpu", "examples/ranks", "examples/cpu")
        )
    values = {key: value for example in examples for key, value in example.items()}
    values |= {"model": examples[1]["model"], "decode": examples[1]["decode"]}
    run = api.restricted_namespace("released")

    def state():
        pods = {name: each["spec"]["template"] for name, each in api.deployments("released").items()}
        return api.identities("released"), pods

    run("install", "shop", RELEASED, values=values)
    before = state()
    # The first gives the new templates none of the new defaults.
    run("upgrade", "shop", CHART, "--reuse-values")
    assert state() == before
    run(
        "upgrade",
        "shop",
        CHART,
        "--reuse-values",
        "--set=router.autoscaling.enabled=true,ingress.enabled=true",
    )
    assert state() == before
    whole = {
        key: each | values.get(key, {}) if isinstance(each, dict) else values.get(key, each)
        for key, each in defaults.items()
    }
    run("upgrade", "shop", CHART, "--reset-values", values=whole)
    assert state() == before


def test_a_released_copy_under_an_alias_keeps_its_names_also_beside_a_later_copy(api, tmp_path):
    run = api.restricted_namespace("aliased")
    run("install", "shop", umbrella(tmp_path / "old", "chat", chart=RELEASED), values={"chat": MODEL})
    before = api.identities("aliased")
    run("upgrade", "shop", umbrella(tmp_path / "new", "chat"), values={"chat": MODEL})
    assert api.identities("aliased") == before
    run("upgrade", "shop", umbrella(tmp_path / "both", "chat", "code"), values={"chat": MODEL, "code": MODEL})
    after = api.identities("aliased")
    assert {key: each for key, each in after.items() if "-code" not in key[1]} == before
    assert len(after) == 2 * len(before)
