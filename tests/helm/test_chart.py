"""What the chart renders, and what it refuses."""

import json
import subprocess

import pytest
import yaml

from support.charts import CHART, EXAMPLES, helm, render, selects
from support.processes import program

MODEL = {"model": "a/b"}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_passes_lint(example):
    done = helm("lint", CHART, "--strict", "--kube-version=1.34.0", "--values", example)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model": ""}, "model is required"),
        ({"model": "/data/llama"}, "does not match pattern"),
        ({"modle": "a/b"}, "modle"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"replicas": 0}}, "/decode/replicas"),
        ({"decode": {"resources": {"limits": {"memory": "8GB"}}}}, "memory"),
        ({"decode": {"autoscaling": {"target": 70}}}, "/decode/autoscaling/target"),
        ({"decode": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above its maxReplicas"),
        ({"router": {"autoscaling": {"target": 0.7}}}, "router.autoscaling takes no target"),
        ({"router": {"drainSeconds": 5}}, "at least that of the pods"),
        ({"podArgs": ["--dtype", "float32"]}, "/podArgs/1"),
        ({"podArgs": ["--drain-seconds=500"]}, "the chart's own to set"),
        ({"podArgs": ["--transfer=nixl"]}, "the chart's own to set"),
        ({"transfer": "rdma"}, "/transfer"),
        ({"router": {"ranks": 2}}, "ranks"),
        ({"decode": {"ranks": 4, "gpus": 2}}, "each rank takes one GPU"),
        ({"decode": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "decode.gpus sets the limit"),
        ({"decode": {"resources": {"requests": {"nvidia.com/gpu": 1}}}}, "decode.gpus sets the limit"),
        ({"decode": {"gpus": 1, "args": ["--device=cpu"]}}, "decode.gpus sets --device"),
        ({"decode": {"maxSurge": 0}}, "both be 0"),
        ({"image": {"repository": "host:5000/kvrelay:1"}}, "/image/repository"),
        ({"model": "/models/a"}, "needs modelVolume"),
        ({"tokenizer": "/models/a"}, "needs modelVolume"),
        ({"podArgs": ["--tensor-parallel-size=2"]}, "the chart's own to set"),
        ({"chatTemplate": "./template.jinja"}, "/chatTemplate"),
        ({"corsOrigins": ["example.com"]}, "/corsOrigins/0"),
        ({"model": "/models/a", "modelVolume": {"emptyDir": {}}, "revision": "v2"}, "revision needs"),
        ({"kvCacheDtype": "fp8"}, "/kvCacheDtype"),
        ({"copyToCache": True}, "a path under /models"),
        ({"routes": {"http": {"hostnames": ["a.example.com"]}}}, "no parentRefs"),
    ],
)
def test_a_bad_or_unknown_value_is_refused(values, words):
    done = helm("template", CHART, "--kube-version=1.34.0", values=MODEL | values)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def test_a_gguf_tag_and_the_tokenizer_reach_every_role_and_the_rounding_only_pods():
    values = {"model": "a/b:UD-Q4_K_XL", "tokenizer": "/models/t.json", "modelVolume": {"emptyDir": {}}}
    objects = render(values=values | {"quantize": "int4", "kvCacheDtype": "int8"})
    for role in ("router", "prefill", "decode"):
        (container,) = objects["Deployment", f"kvrelay-{role}"]["spec"]["template"]["spec"]["containers"]
        assert {"a/b:UD-Q4_K_XL", "--tokenizer=/models/t.json"} <= {*container["args"]}
        rounding = [word for word in container["args"] if word.startswith(("--quantize", "--kv-cache"))]
        assert rounding == ["--quantize=int4", "--kv-cache-dtype=int8"] * (role != "router")


def test_routers_get_names_origins_and_a_template_and_every_role_the_revision_and_the_length():
    template = '  {{ messages }} "é" <|end|>\\n\r\n\n'
    values = MODEL | {"servedModelNames": ["b", "a"], "corsOrigins": ["*"], "revision": "v2"}
    values["returnRoutedExperts"] = True
    objects = render(values=values | {"chatTemplate": template, "maxModelLen": 2000000})
    pods = {
        role: objects["Deployment", f"kvrelay-{role}"]["spec"]["template"] for role in ("router", "decode")
    }
    router, decode = (pod["spec"]["containers"][0]["args"] for pod in pods.values())
    assert {"--revision=v2", "--max-model-len=2000000", "--return-routed-experts"} <= {*router} & {*decode}
    own = ["--served-model-name=b", "--served-model-name=a", "--cors-origin=*"]
    assert [word for word in router + decode if word in own] == own
    assert objects["ConfigMap", "kvrelay-template"]["data"] == {"chat_template.jinja": template}

    changed = render(values=values | {"chatTemplate": "{{ messages }}", "maxModelLen": 2000000})
    restarts = [
        changed["Deployment", f"kvrelay-{role}"]["spec"]["template"] != pod for role, pod in pods.items()
    ]
    assert restarts == [True, False]


def test_every_part_of_a_split_gguf_file_is_copied():
    values = {"model": "/models/q/m-00001-of-00010.gguf", "ngramTable": "/models/t.gguf", "copyToCache": True}
    objects = render(values=values | {"modelVolume": {"emptyDir": {}}})
    spec = objects["Deployment", "kvrelay-decode"]["spec"]["template"]["spec"]
    parts = [f"/models/q/m-{number:05}-of-00010.gguf" for number in range(1, 11)]
    assert spec["initContainers"][0]["args"] == [*parts, "/models/t.gguf", "/cache"]
    assert spec["containers"][0]["args"][0] == "/cache/m-00001-of-00010.gguf"


def test_each_role_gets_its_own_ranks_and_gpus_and_both_the_transport():
    objects = render(
        values=MODEL | {"transfer": "nixl", "prefill": {"ranks": 4, "gpus": 4}, "decode": {"ranks": 2}}
    )
    found = {}
    for role in ("router", "prefill", "decode"):
        (container,) = objects["Deployment", f"kvrelay-{role}"]["spec"]["template"]["spec"]["containers"]
        flags = [
            word for word in container["args"] if word.startswith(("--tensor", "--transfer", "--device"))
        ]
        found[role] = flags, container["resources"]["limits"].get("nvidia.com/gpu")
    assert found == {
        "router": ([], None),
        "prefill": (["--tensor-parallel=4", "--transfer=nixl", "--device=cuda"], 4),
        "decode": (["--tensor-parallel=2", "--transfer=nixl"], None),
    }
    for role, other in (("prefill", "decode"), ("decode", "prefill")):
        rules = objects["NetworkPolicy", f"kvrelay-{role}"]["spec"]["ingress"]
        ((peer,),) = (rule["from"] for rule in rules if "ports" not in rule)
        assert peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == other


def test_routers_get_the_targets_and_an_autoscaler_can_follow_the_pods_that_they_desire():
    scaling = {"autoscaling": {"enabled": True, "follow": "desiredPods"}}
    objects = render(values=MODEL | {"ttftTargetMs": 900, "itlTargetMs": 40.5, "decode": scaling})
    (router,) = objects["Deployment", "kvrelay-router"]["spec"]["template"]["spec"]["containers"]
    assert {"--ttft-target-ms=900", "--itl-target-ms=40.5"} <= set(router["args"])
    (metric,) = objects["HorizontalPodAutoscaler", "kvrelay-decode"]["spec"]["metrics"]
    assert metric["external"] == {
        "metric": {
            "name": "kvrelay_router_desired_pods",
            "selector": {"matchLabels": {"job": "kvrelay", "role": "decode"}},
        },
        "target": {"type": "AverageValue", "averageValue": "1"},
    }


def test_only_routers_reach_a_decode_pod_and_only_they_and_decode_pods_a_prefill_pod():
    objects = render(values=MODEL)
    pods = {name: each["spec"]["template"] for (kind, name), each in objects.items() if kind == "Deployment"}
    labels = {
        name: pod["metadata"]["labels"]
        for name, pod in (pods | {"test": objects["Pod", "kvrelay-test"]}).items()
    }
    labels["another release"] = labels["kvrelay-router"] | {"app.kubernetes.io/instance": "other"}

    def chosen(selector):
        return [name for name, own in labels.items() if selects(selector["podSelector"]["matchLabels"], own)]

    allowed = {
        target: sorted(
            source for rule in each["spec"]["ingress"] for peer in rule["from"] for source in chosen(peer)
        )
        for (kind, _), each in objects.items()
        if kind == "NetworkPolicy"
        for target in chosen(each["spec"])
    }
    assert allowed == {
        "kvrelay-prefill": ["kvrelay-decode", "kvrelay-router"],
        "kvrelay-decode": ["kvrelay-router"],
    }


def test_each_grace_period_covers_its_pause_and_its_drain_and_the_routers_is_the_longest():
    graces = {}
    for (kind, name), each in render(values=MODEL).items():
        if kind == "Deployment":
            spec = each["spec"]["template"]["spec"]
            (container,), graces[name] = spec["containers"], spec["terminationGracePeriodSeconds"]
            (drain,) = (
                int(word.partition("=")[2]) for word in container["args"] if "--drain-seconds" in word
            )
            assert graces[name] > container["lifecycle"]["preStop"]["sleep"]["seconds"] + drain
            assert (
                spec["automountServiceAccountToken"],
                container["securityContext"]["readOnlyRootFilesystem"],
            ) == (False, True)
    assert max(graces, key=graces.get) == "kvrelay-router"


def test_the_rules_and_the_dashboards_queries_pass_promtool_and_an_outage_fires(tmp_path):
    objects = render("--values", CHART / "examples/cpu.yaml")
    rules = objects["PrometheusRule", "kvrelay"]["spec"]
    (dashboard,) = objects["ConfigMap", "kvrelay-dashboard"]["data"].values()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    rules["groups"].append(
        {"name": "panels", "rules": [{"record": f"q{at}", "expr": q} for at, q in enumerate(queries)]}
    )
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))

    series = 'kvrelay_router_pod_ready{namespace="llm", job="kvrelay", role="decode", address="a"}'
    (rule,) = (each for each in rules["groups"][0]["rules"] if each["alert"] == "KvrelayNoDecodePod")
    firing = [{"exp_labels": rule["labels"], "exp_annotations": rule["annotations"]}]
    checks = [
        {"eval_time": at, "alertname": rule["alert"], "exp_alerts": alerts}
        for at, alerts in (("9m", []), ("19m", firing))
    ]
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": "1+0x10 0+0x10"}],
        "alert_rule_test": checks,
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    for command in (["check", "rules", "rules.yaml"], ["test", "rules", "test.yaml"]):
        done = subprocess.run([program("promtool"), *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert len(queries) > 15
