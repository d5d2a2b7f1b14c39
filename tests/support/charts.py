"""Renders the Helm chart, and plays the kubelet for what comes out, with local processes."""

import json
import re
import ssl
import subprocess
import urllib.request
from base64 import b64decode
from pathlib import Path

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.processes import KVRELAY, program

CHART = Path(__file__).parents[2] / "helm/kvrelay"
EXAMPLES = sorted(CHART.glob("examples/*.yaml"))

# In place of the cluster's DNS, for the processes that get it on their path.
_RESOLVER = """
import json, os, socket
real = socket.getaddrinfo
def resolve(host, *rest, **options):
    if not str(host).endswith(".svc"):
        return real(host, *rest, **options)
    with open(os.environ["TEST_DNS"]) as records:
        addresses = json.load(records).get(host, [])
    return [found for address in addresses for found in real(address, *rest, **options)]
socket.getaddrinfo = resolve
"""


def helm(*arguments, values=None):
    """`values` go in as a file."""
    command = [program("helm"), *map(str, arguments), *["--values=-"] * (values is not None)]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(*arguments, values=None):
    """The objects, by kind and name."""
    done = helm(
        "template", "kvrelay", CHART, "--namespace=llm", "--kube-version=1.34.0", *arguments, values=values
    )
    assert done.returncode == 0, done.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each
    }


def selects(selector, labels):
    return selector.items() <= labels.items()


class Kubelet:
    """Each pod gets a loopback address and a folder of its own."""

    def __init__(self, processes, folder, objects, secrets):
        self.pods = []
        self._processes, self._folder, self._objects = processes, folder, objects
        self._secrets = secrets | {
            name: {key: b64decode(value) for key, value in each["data"].items()}
            for (kind, name), each in objects.items()
            if kind == "Secret"
        }
        self._count = 0
        (folder / "sitecustomize.py").write_text(_RESOLVER)
        self._publish()

    def start(self, kind, name):
        template = self._objects[kind, name]
        template = template["spec"]["template"] if kind == "Deployment" else template
        self._count += 1
        address, root, spec = f"127.77.0.{self._count}", self._folder / f"pod-{self._count}", template["spec"]
        for container in [*spec.get("initContainers", []), *spec["containers"]]:
            pod = self._run(
                container, {each["name"]: each for each in spec.get("volumes", [])}, root, address
            )
            assert container is spec["containers"][0] or pod.wait() == 0, pod.log()
        pod.ip, pod.labels, pod.spec, pod.root = address, template["metadata"]["labels"], spec, root
        self.pods.append(pod)
        self._publish()
        return pod

    def delete(self, pod):
        """It leaves DNS only once it has ended, which is as late as can be."""
        pod.terminate()
        code = pod.wait(pod.spec["terminationGracePeriodSeconds"])
        self.pods.remove(pod)
        self._publish()
        return code

    def probe(self, pod, name):
        probe = pod.spec["containers"][0][name]
        try:
            if "grpc" in probe:
                with grpc.insecure_channel(
                    f"{pod.ip}:{probe['grpc']['port']:d}", [("grpc.enable_http_proxy", 0)]
                ) as channel:
                    request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
                    return health_pb2_grpc.HealthStub(channel).Check(request, timeout=5).status == 1
            get = probe["httpGet"]
            return bool(self.get(f"{get['scheme'].lower()}://{pod.ip}:{get['port']:d}{get['path']}"))
        except (grpc.RpcError, OSError):
            assert pod.poll() is None, pod.log()
            return False

    @staticmethod
    def get(url):
        """Like the kubelet, it checks no certificate."""
        tls = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(url) as reply:
            return reply.read().decode()

    def _endpoints(self):
        services = ((name, each["spec"]) for (kind, name), each in self._objects.items() if kind == "Service")
        return {
            f"{name}.llm.svc": [pod.ip for pod in self.pods if selects(spec["selector"], pod.labels)]
            for name, spec in services
        }

    def _publish(self):
        (draft := self._folder / "dns.new").write_text(json.dumps(self._endpoints()))
        draft.replace(self._folder / "dns.json")

    def _run(self, container, volumes, root, address):
        mounts = {
            each["mountPath"]: self._volume(volumes[each["name"]], root)
            for each in container.get("volumeMounts", [])
        }

        def local(word):
            # A Service's own address would lead to one of its pods.
            word = re.sub(r"(?<=--address=)[\w.-]+", lambda name: self._endpoints()[name[0]][0], word)
            return re.sub(r"(?:^|(?<==))/(?:dev/)?\w+", lambda path: str(mounts[path[0]]), word)

        env = {"PYTHONPATH": str(self._folder), "TEST_DNS": str(self._folder / "dns.json")}
        env |= {"KVRELAY_PORT": "tcp://10.0.0.1:50051", "KVRELAY_HTTP_PORT": "tcp://10.0.0.2:80"}
        for each in container.get("env", []):
            source = each.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                env[each["name"]] = self._secrets[reference["name"]][reference["key"]].decode()
            elif source == {"fieldRef": {"fieldPath": "status.podIP"}} or each["value"] == "::":
                env[each["name"]] = address  # in a network namespace, that is every address
            else:
                env[each["name"]] = local(each["value"])
        first, *words = [*container["command"], *container["args"]]
        return self._processes.start_other(
            KVRELAY if first == "kvrelay" else first, *map(local, words), env=env
        )

    def _volume(self, volume, root):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        (folder := root / volume["name"]).mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            data = self._secrets[secret["secretName"]]
            for item in secret.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_bytes(data[item["key"]])
        if named := volume.get("configMap"):
            for key, text in self._objects["ConfigMap", named["name"]]["data"].items():
                (folder / key).write_text(text)
        return folder
