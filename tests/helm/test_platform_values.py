"""The values that fit the chart to a shared cluster: names, images, accounts, pod fields and ways in."""

import copy
import json

import pytest
import yaml

from support.chart_parts import MODEL, ROLES, container, mounted, parsed, pod_spec, refusal, umbrella
from support.charts import CHART, helm, render, selects
from support.crd_schemas import PACKAGES, schema_faults

ON = {"enabled": True}
GATEWAY = {"parentRefs": [{"name": "gateway", "sectionName": "https"}]}
EVERY_KIND = MODEL | {
    "chatTemplate": "{{ messages }}",
    "tls": {"secret": "tls"},
    "serviceAccount": {"create": True},
    "routes": {"http": GATEWAY, "grpc": GATEWAY},
    "router": {"autoscaling": ON},
    "decode": {"autoscaling": ON | {"follow": "desiredPods"}},
    **dict.fromkeys(("serviceMonitor", "alerts", "dashboard", "ingress", "grpcIngress"), ON),
}
HEADER = {"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["cookie"]}}
SERVICE = {
    "type": "LoadBalancer",
    "loadBalancerClass": "example.com/inner",
    "loadBalancerSourceRanges": ["192.0.2.0/24"],
    "externalTrafficPolicy": "Local",
    "sessionAffinity": "ClientIP",
}
FETCH = {"name": "fetch", "image": "fetch:1", "args": ["a: b", "{{ c }}"]}


def copies(chart, values, release="shop"):
    done = helm("template", release, chart, "--kube-version=1.34.0", values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def selectors(value):
    if isinstance(value, dict):
        for key, inner in value.items():
            is_selector = key in ("selector", "matchLabels") and "app.kubernetes.io/name" in inner
            yield from [inner] if is_selector else selectors(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from selectors(inner)


@pytest.fixture(scope="module")
def plain():
    return render(values=EVERY_KIND)


@pytest.fixture(scope="module")
def fitted():
    return render(
        values=EVERY_KIND
        | {
            "model": "/models/m",
            "modelVolume": {"emptyDir": {}},
            "copyToCache": True,
            "commonLabels": {"team": "ml"},
            "commonAnnotations": {"owner": "ml", "note": "common"},
            "global": {"imageRegistry": "mirror:5000/ml/", "imagePullSecrets": ["all", {"name": "shared"}]},
            "image": {"repository": "ghcr.io/us/kvrelay", "tag": "cpu", "pullSecrets": ["all"]},
            "serviceAccount": {"create": True, "name": "llm", "annotations": {"role": "reader"}},
            "service": SERVICE
            | {"httpNodePort": 30080, "labels": {"a": "b"}, "annotations": {"note": "own"}},
            "ingress": ON
            | {
                "className": "nginx",
                "hosts": [{"host": "*.example.com", "paths": [{"path": "/tokenize", "pathType": "Exact"}]}],
                "tls": [{"secretName": "site"}],
            },
            "routes": {
                "http": GATEWAY
                | {
                    "hostnames": ["*.example.com"],
                    "matches": [{"path": {"value": "/"}}],
                    "filters": [HEADER],
                    "timeouts": {"request": "1h"},
                    "annotations": {"note": "own"},
                },
                "grpc": GATEWAY | {"matches": [{"method": {"service": "a.B"}}], "filters": [HEADER]},
            },
            "router": {
                "autoscaling": ON | {"targetCPUUtilizationPercentage": 60, "behavior": {"scaleDown": {}}},
                "serviceAccountName": "edge",
            },
            "prefill": {"image": {"repository": "mirror:5000/ml/prefill"}},
            "decode": {
                "image": {
                    "repository": "us/gpu",
                    "tag": "cuda",
                    "pullPolicy": "Always",
                    "pullSecrets": ["gpu"],
                },
                "env": [{"name": "HOME", "value": "/data"}],
                "envFrom": [{"secretRef": {"name": "more"}}],
                "schedulerName": "volcano",
                "initContainers": [FETCH],
                "extraVolumes": [{"name": "data", "emptyDir": {}}],
                "extraVolumeMounts": [{"name": "data", "mountPath": "/data"}],
                "podSecurityContext": {"runAsUser": 0, "runAsNonRoot": False, "fsGroup": None},
                "securityContext": {"readOnlyRootFilesystem": False, "capabilities": {"add": ["IPC_LOCK"]}},
                "topologySpreadConstraints": [
                    {"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
                ],
            },
        }
    )


@pytest.mark.parametrize(
    ("release", "aliases"),
    [("shop", ("chat", "kvrelay")), ("9-chat-code-" + "x" * 41, ("chat", "Code_2"))],
    ids=["short", "long"],
)
def test_aliased_copies_share_no_name_selector_or_job(tmp_path, plain, release, aliases):
    objects = copies(umbrella(tmp_path, *aliases), dict.fromkeys(aliases, EVERY_KIND | ON), release)
    assert len({(each["kind"], each["metadata"]["name"]) for each in objects}) == 2 * len(plain)
    services = [each["metadata"] for each in objects if each["kind"] == "Service"]
    assert all(len(each["name"]) <= 63 and each["name"][0].isalpha() for each in services)

    def app(labels):
        return labels["app.kubernetes.io/name"]

    targets = [each["spec"]["template"]["metadata"] for each in objects if each["kind"] == "Deployment"]
    (label,) = {each["spec"]["jobLabel"] for each in objects if each["kind"] == "ServiceMonitor"}
    jobs = {(app(each["labels"]), each["labels"][label]) for each in services}
    assert len(jobs) == len({job for _, job in jobs}) == 2
    for each in objects:
        own = app(each["metadata"]["labels"])
        for selector in selectors(each):
            assert {app(pod["labels"]) for pod in targets if selects(selector, pod["labels"])} == {own}
        job = dict(jobs)[own]
        match each["kind"], each["metadata"]["name"].rpartition("-")[2]:
            case "PrometheusRule", _:
                rules = each["spec"]["groups"][0]["rules"]
                assert all(f'job="{job}"' in rule["expr"] and rule["labels"]["job"] == job for rule in rules)
            case "ConfigMap", "dashboard":
                (text,) = each["data"].values()
                assert json.loads(text)["title"].endswith(f"/{job}")
                assert f'job=\\"{job}\\"' in text
            case "HorizontalPodAutoscaler", "decode":
                assert (
                    each["spec"]["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]["job"] == job
                )


def test_a_condition_leaves_a_copy_out_and_overrides_name_the_others(tmp_path):
    values = {
        "a": {"enabled": False},
        "b": MODEL | {"nameOverride": "chat"},
        "c": MODEL | {"fullnameOverride": "code"},
        "global": {"imageRegistry": "mirror", "another": {"chart": 1}},
    }
    objects = copies(umbrella(tmp_path, "a", "b", "c"), values)
    routers = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]["containers"][0]
        for each in objects
        if each["kind"] == "Deployment" and each["metadata"]["name"].endswith("router")
    }
    assert routers.keys() == {"shop-chat-router", "code-router"}
    assert "--decode=dns:///code-decode.default.svc:50051" in routers["code-router"]["args"]
    assert routers["code-router"]["image"] == "mirror/kvrelay:0.1.0"
    assert copies(CHART, EVERY_KIND | {"enabled": False}) == []


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ({"fullnameOverride": "x"}, {"fullnameOverride": "x-decode"}, "both take the name x-decode"),
        ({"fullnameOverride": "x"}, {"nameOverride": "a"}, "both take the label app.kubernetes.io/name=a"),
    ],
)
def test_copies_that_would_collide_are_refused(tmp_path, a, b, words):
    assert words in refusal({"a": MODEL | a, "b": MODEL | b}, umbrella(tmp_path, "a", "b"))


def test_a_schema_error_names_the_role():
    wrong = {"replica": 2, "image": {"tag": 1}, "initContainers": [{"name": "a"}], "schedulerName": "A"}
    text = refusal(MODEL | dict.fromkeys(ROLES, wrong))
    for role in ROLES:
        assert f"at '/{role}': additional properties 'replica'" in text
        assert all(f"'/{role}/{path}'" in text for path in ("image/tag", "initContainers/0", "schedulerName"))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"prefill": {"args": ["--port=1"]}}, "prefill.args: --port=1 is the chart's own"),
        ({"decode": {"extraVolumes": [{"name": "cache"}]}}, "decode.extraVolumes: there is already"),
        ({"router": {"extraVolumeMounts": [{"name": "a", "mountPath": "/a"}]}}, "no volume named a"),
        ({"router": {"extraVolumeMounts": [{"name": "tmp", "mountPath": "/cache/"}]}}, "already mounted"),
        ({"router": {"autoscaling": ON, "resources": {"requests": None}}}, "router.resources.requests.cpu"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "commonLabels: app.kubernetes.io/name"),
        ({"routes": {"grpc": {"timeouts": {"request": "1s"}}}}, "routes.grpc takes no timeouts"),
        ({"global": {"imageRegistry": "https://mirror"}}, "/global/imageRegistry"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, words):
    assert words in refusal(MODEL | values)


def test_every_object_and_pod_has_the_common_labels_and_annotations_but_no_selector(fitted):
    pods = [each["spec"]["template"] for (kind, _), each in fitted.items() if kind == "Deployment"]
    for each in [*fitted.values(), *pods]:
        assert (each["metadata"]["labels"]["team"], each["metadata"]["annotations"]["owner"]) == ("ml", "ml")
    assert {len(selector) for selector in selectors([*fitted.values()])} == {2, 3}
    own = {key for key, each in fitted.items() if each["metadata"]["annotations"]["note"] == "own"}
    assert own == {("Service", "kvrelay"), ("HTTPRoute", "kvrelay")}


def test_each_role_has_its_image_from_the_global_registry_and_its_account(fitted):
    found = {
        role: (
            container(fitted, role)["image"],
            container(fitted, role)["imagePullPolicy"],
            [each["name"] for each in pod_spec(fitted, role)["imagePullSecrets"]],
            pod_spec(fitted, role)["serviceAccountName"],
        )
        for role in (*ROLES, "test")
    }
    router = ("mirror:5000/ml/us/kvrelay:cpu", "IfNotPresent", ["all", "shared"], "edge")
    assert found == {
        "router": router,
        "test": router,
        "prefill": ("mirror:5000/ml/prefill:cpu", "IfNotPresent", ["all", "shared"], "llm"),
        "decode": ("mirror:5000/ml/us/gpu:cuda", "Always", ["all", "shared", "gpu"], "llm"),
    }
    assert fitted["ServiceAccount", "llm"]["metadata"]["annotations"]["role"] == "reader"


def test_a_role_takes_pod_fields_that_leave_the_others_alone(fitted, plain):
    spec, main = pod_spec(fitted, "decode"), container(fitted, "decode")
    fetch, copier = spec["initContainers"]
    assert (fetch, copier["image"], spec["schedulerName"]) == (FETCH, main["image"], "volcano")
    assert mounted(fitted, "decode", "/data")[1] == {"name": "data", "emptyDir": {}}
    assert main["envFrom"] == [{"secretRef": {"name": "more"}}]
    assert [each["value"] for each in main["env"] if each["name"] == "HOME"] == ["/data"]
    assert spec["securityContext"] == {
        "runAsUser": 0,
        "runAsNonRoot": False,
        "runAsGroup": 10001,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert main["securityContext"] == copier["securityContext"]
    assert main["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": False,
        "capabilities": {"add": ["IPC_LOCK"]},
    }
    (spread,) = spec["topologySpreadConstraints"]
    selector = fitted["Deployment", "kvrelay-decode"]["spec"]["selector"]
    assert (spread["topologyKey"], spread["labelSelector"]) == ("zone", selector)
    for key in ("securityContext", "topologySpreadConstraints", "schedulerName"):
        assert pod_spec(fitted, "prefill").get(key) == pod_spec(plain, "prefill").get(key)
    assert [parsed(fitted, role)["--drain-seconds"] for role in ROLES] == [120, 30, 60]


def test_no_pod_names_a_user_or_group_where_the_cluster_assigns_them():
    objects = render("--values", CHART / "examples/platform.yaml")
    for role in (*ROLES, "test"):
        assert {*pod_spec(objects, role)["securityContext"]}.isdisjoint(
            {"runAsUser", "runAsGroup", "fsGroup"}
        )
        assert pod_spec(objects, role)["serviceAccountName"] == "kvrelay"


def test_routers_scale_by_their_cpu(plain, fitted):
    specs = [objects["HorizontalPodAutoscaler", "kvrelay-router"]["spec"] for objects in (plain, fitted)]
    targets = [spec["metrics"][0]["containerResource"] for spec in specs]
    assert [each["target"]["averageUtilization"] for each in targets] == [80, 60]
    assert targets[0]["container"] == container(plain, "router")["name"]
    assert [bool(spec["behavior"]["scaleDown"]) for spec in specs] == [True, False]
    assert "replicas" not in plain["Deployment", "kvrelay-router"]["spec"]


def test_the_ways_in_pass_only_the_api_unless_told_otherwise(plain, fitted):
    def paths(objects, name):
        return [
            (rule.get("host"), path["path"], path["pathType"], path["backend"]["service"]["port"]["name"])
            for rule in objects["Ingress", name]["spec"]["rules"]
            for path in rule["http"]["paths"]
        ]

    assert paths(plain, "kvrelay") == [(None, "/v1", "Prefix", "http")]
    assert paths(plain, "kvrelay-grpc") == [(None, "/", "Prefix", "grpc")]
    assert paths(fitted, "kvrelay") == [("*.example.com", "/tokenize", "Exact", "http")]
    ingress = fitted["Ingress", "kvrelay"]["spec"]
    assert (ingress["ingressClassName"], ingress["tls"]) == ("nginx", [{"secretName": "site"}])

    rules = [objects["HTTPRoute", "kvrelay"]["spec"]["rules"][0] for objects in (plain, fitted)]
    assert [([each["path"]["value"] for each in rule["matches"]], rule["timeouts"]) for rule in rules] == [
        (["/v1"], {"request": "0s"}),
        (["/"], {"request": "1h"}),
    ]
    assert rules[1]["filters"] == fitted["GRPCRoute", "kvrelay"]["spec"]["rules"][0]["filters"] == [HEADER]

    service = fitted["Service", "kvrelay"]
    assert SERVICE.items() <= service["spec"].items()
    assert [port.get("nodePort") for port in service["spec"]["ports"]] == [None, 30080]
    assert service["metadata"]["labels"]["a"] == "b"


def test_other_projects_objects_meet_their_real_schemas(plain, fitted):
    theirs = [
        each for objects in (plain, fitted) for each in objects.values() if each["apiVersion"] in PACKAGES
    ]
    assert {each["kind"] for each in theirs} == {"ServiceMonitor", "PrometheusRule", "HTTPRoute", "GRPCRoute"}
    assert schema_faults(theirs) == []

    monitor, route = (copy.deepcopy(plain[kind, "kvrelay"]) for kind in ("ServiceMonitor", "HTTPRoute"))
    monitor["spec"]["endpoints"][1]["tlsConfig"]["serverNames"] = "a"
    route["spec"]["rules"][0]["timeouts"]["request"] = "never"
    unknown, wrong = schema_faults([monitor, route])
    assert unknown == "ServiceMonitor/spec/endpoints/1/tlsConfig/serverNames is unknown"
    assert "/spec/rules/0/timeouts/request" in wrong
