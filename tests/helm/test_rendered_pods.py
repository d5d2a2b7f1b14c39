"""The chart's own commands, arguments, variables and probes, as local processes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import trustme

from kvrelay import Client, Sampling
from support.charts import Kubelet, render
from support.checkpoints import random_prompt
from support.processes import wait_until

ON = {"enabled": True}


def test_the_rendered_pods_serve_scale_and_export_every_metric_that_the_chart_names(
    processes, tiny, tmp_path
):
    objects = render(
        values={
            "model": f"/models/{tiny.name}",
            "modelVolume": {"hostPath": {"path": str(tiny.parent)}},
            "copyToCache": True,
            "apiKey": {"secret": "keys"},
            "hubToken": {"secret": "keys"},
            "tls": {"secret": "tls"},
            "podTls": {"secret": "tls"},
            "podArgs": ["--threads=1"],
            "transfer": "nixl",
            "servedModelNames": ["tuned"],
            "chatTemplate": "{{ messages[0].content }}",
            "maxModelLen": "1K",
            "router": {"args": ["--local-prefill-tokens=64"]},
            # Pods of different sizes would differ in their last bits, and so in some long answers.
            "prefill": {"autoscaling": ON, "ranks": 2, "hostCacheMib": 8, "diskCache": ON | {"sizeMib": 64}},
            "decode": {"autoscaling": ON, "ranks": 2, "drainSeconds": 0},
            **dict.fromkeys(("serviceMonitor", "alerts", "dashboard"), ON),
        }
    )
    authority = trustme.CA()
    certificate = authority.issue_cert("127.77.0.1", "kvrelay-pod")
    tls = {
        "tls.crt": certificate.cert_chain_pems[0],
        "tls.key": certificate.private_key_pem,
        "ca.crt": authority.cert_pem,
    }
    secrets = {
        "keys": {"api-key": b"key\n", "token": b"t"},
        "tls": {key: pem.bytes() for key, pem in tls.items()},
    }
    kubelet = Kubelet(processes, tmp_path, objects, secrets)

    def start(*roles):
        pods = [kubelet.start("Deployment", f"kvrelay-{role}") for role in roles]
        wait_until(lambda: all(kubelet.probe(pod, "startupProbe") for pod in pods))
        return pods

    (router,) = start("router")
    assert (kubelet.probe(router, "livenessProbe"), kubelet.probe(router, "readinessProbe")) == (True, False)
    prefill, old = start("prefill", "decode")
    wait_until(
        lambda: all(
            kubelet.probe(pod, f"{kind}Probe") for pod in kubelet.pods for kind in ("liveness", "readiness")
        )
    )
    router.logged(f"The prefill pod {prefill.ip}:50051 is ready")
    test = kubelet.start("Pod", "kvrelay-test")
    assert (test.wait(), len(json.loads(test.log())["token_ids"])) == (0, 8)

    answers, busy = [], True
    with (
        Client(f"{router.ip}:50051", api_key="key", tls=router.root / "tls/ca.crt") as client,
        ThreadPoolExecutor() as threads,
    ):

        def keep_asking(seed):
            while busy:
                answers.append(
                    (
                        seed,
                        client.generate(
                            random_prompt(99, seed), Sampling(max_tokens=900, seed=1, ignore_eos=True)
                        ),
                    )
                )

        assert (client.model_info().name, client.model_info().context_length) == ("tuned", 1024)
        assert client.tokenize([{"role": "user", "content": "Hi"}]) == client.tokenize("Hi")
        load = [threads.submit(keep_asking, seed) for seed in range(6)]
        try:
            (new,) = start("decode")
            wait_until(lambda: any(answer.trace.decode_pod == f"{new.ip}:50051" for _, answer in answers))
            assert kubelet.delete(old) == 0
            wait_until(lambda: old.ip not in kubelet.get(f"https://{router.ip}:8000/metrics"))
        finally:
            busy = False
        for each in load:
            each.result()
    assert len({(seed, answer.token_ids) for seed, answer in answers}) == 6
    assert any(answer.trace.prefill_pod == f"{prefill.ip}:50051" for _, answer in answers)

    def exported(url):
        return set(re.findall(r"(?m)^[\w:]+", kubelet.get(url)))

    def named(*keys):
        return set(re.findall(r"kvrelay_\w+", json.dumps([objects[key] for key in keys])))

    dropped = objects["ServiceMonitor", "kvrelay"]["spec"]["endpoints"][1]["metricRelabelings"][0]["regex"]
    scraped = {
        name for name in exported(f"https://{router.ip}:8000/metrics") if not re.fullmatch(dropped, name)
    }
    for role, pod in (("prefill", prefill), ("decode", new)):
        scraped |= (own := exported(f"http://{pod.ip}:8000/metrics"))
        assert set() < named(("HorizontalPodAutoscaler", f"kvrelay-{role}")) <= own
    assert len(names := named(("PrometheusRule", "kvrelay"), ("ConfigMap", "kvrelay-dashboard"))) > 15
    assert names <= scraped
