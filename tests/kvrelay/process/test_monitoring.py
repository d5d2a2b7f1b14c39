"""Logs and metrics of real processes."""

import json
import re
import urllib.request
from pathlib import Path

import pytest

from kvrelay import Client, RequestError, Sampling
from support.checkpoints import ENGLISH
from support.metrics import Metrics
from support.processes import DIRECT

SECRET = "Zanzibar"


def scrape(url):
    with DIRECT.open(url) as reply:
        return Metrics(reply.read().decode())


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_one_id_runs_through_all_three_logs_and_no_prompt_does(processes, tiny, log_format):
    server = processes.start("serve", tiny, env={"KVRELAY_LOG_FORMAT": log_format, "KVRELAY_HTTP_PORT": "0"})
    body = {"prompt": SECRET + ENGLISH, "max_tokens": 30, "cache_salt": SECRET, "guided_choice": [SECRET]}
    request = urllib.request.Request(
        f"{server.url()}/v1/completions", json.dumps(body).encode(), {"X-Request-Id": "my id"}
    )
    with DIRECT.open(request) as reply:
        request_id = reply.headers["X-Request-Id"]
    with Client(server.address()) as client, pytest.raises(RequestError, match=SECRET):
        client.generate("A", Sampling(json_schema=json.dumps({"type": SECRET})))
    for message in ("Request ended", "Prefill ended", "Decode ended", "Request refused"):
        server.logged(message)
    assert SECRET not in server.log()
    assert "Metrics are at" not in server.log()  # the variable is the router's, not its pods'

    if log_format == "text":
        assert sorted(re.findall(rf" (\w+) +INFO .* request_id={request_id} ", server.log())) == [
            "decode",
            "prefill",
            "router",
        ]
        assert ' client_id="my id" api=openai outcome=finished ' in server.log()
    else:
        lines = {
            line["service"]: line
            for line in map(json.loads, server.log().splitlines())
            if line.get("request_id") == request_id
        }
        assert (lines["router"]["client_id"], lines["router"]["outcome"]) == ("my id", "finished")
        assert (
            lines["prefill"]["computed_tokens"]
            == lines["decode"]["received_tokens"]
            == lines["router"]["prompt_tokens"] - 1
        )


def test_an_error_at_start_is_json_too_and_a_level_silences_the_rest(processes):
    done = processes.run(
        "serve", "./absent", "--port=0", "--http-port=0", "--log-format=json", "--log-level=error"
    )
    line = json.loads(done.stderr)
    assert (done.returncode, line["level"], line["service"]) == (1, "error", "router")
    assert "./absent is not a folder" in line["message"]


@pytest.mark.quick
def test_pods_export_metrics_and_the_docs_name_exactly_what_is_exported(processes, tiny):
    flags = ["--http-port=0", "--threads=1", "--host-cache-mib=1"]
    pods = [processes.start(role, tiny, *flags) for role in ("prefill", "decode")]
    router = processes.start("router", tiny, "--prefill", pods[0].address(), "--decode", pods[1].address())
    with Client(router.address()) as client:
        answer = client.generate(ENGLISH, Sampling(max_tokens=5, ignore_eos=True))
    prefill, decode = (scrape(pod.logged(r"Metrics are at (\S+)\n")[1]) for pod in pods)
    assert prefill("kvrelay_pod_chunk_tokens_sum") == sum(answer.trace.chunks)
    assert prefill("kvrelay_pod_step_seconds_count") == len(answer.trace.chunks)
    assert (
        decode("kvrelay_pod_time_to_first_token_seconds_count"),
        decode("kvrelay_pod_token_gap_seconds_count"),
    ) == (1, 4)
    assert (
        decode("kvrelay_pod_transfer_received_bytes_total")
        > 0
        == decode("vllm:num_requests_waiting", model_name=str(tiny))
    )

    text = decode.text + scrape(f"{router.url()}/metrics").text
    exported = set(re.findall(r"(?m)^# TYPE ((?:kvrelay_|vllm:)\w+)", text))
    documented = set(
        re.findall(
            r"`((?:kvrelay_|vllm:)\w+)`", (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
        )
    )
    assert documented <= exported
    assert all(name.startswith("kvrelay_pod_lane_") for name in exported - documented)
