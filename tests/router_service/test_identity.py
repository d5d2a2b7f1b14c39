"""A router must match its pods, in its tokenizer and in its protocol."""

import json
from dataclasses import replace
from importlib import metadata

import grpc
import pytest
from typer.testing import CliRunner

from kvrelay.cli.commands import app
from kvrelay_core import rpc
from kvrelay_protos.v1 import pod_pb2, pod_pb2_grpc
from support.checkpoints import copy_with


async def problems(router):
    return [pod["error"] for pod in (await router.get("/status"))[1]["pods"]]


async def test_a_router_with_another_tokenizer_stays_unready_and_names_the_difference(
    cluster, tiny, tmp_path, caplog
):
    model = json.loads((tiny / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    other = copy_with(tiny, tmp_path / "other", "tokenizer.json", model=model, normalizer={"type": "NFC"})
    prefill, decode = await cluster.pod("prefill"), await cluster.pod("decode")
    router = await cluster.router(prefill, decode, folder=other)
    assert (await router.get("/readyz"))[0] == 503
    of_prefill, of_decode = await problems(router)
    assert of_prefill is None  # it never uses a tokenizer
    assert "in its vocabulary, normalizer; give both the same --tokenizer" in of_decode
    assert of_decode in caplog.text


async def test_a_routers_metrics_tell_its_template_from_another(cluster, tiny, tmp_path):
    other = copy_with(tiny, tmp_path / "other", "tokenizer_config.json", chat_template="{{ messages }}")
    lines = set()
    for folder in (tiny, tiny, other):
        text = (await (await cluster.router(folder=folder)).metrics()).text
        lines |= {line for line in text.splitlines() if line.startswith("kvrelay_router_model_info")}
    assert len(lines) == 2


async def test_a_router_refuses_a_pod_of_the_first_release(cluster):
    decode = await cluster.pod("decode")
    decode.pod.info = replace(decode.pod.info, protocol=0, version="", tokenizer={})  # as if unset
    (problem,) = await problems(await cluster.router(decode))
    assert problem.startswith("the pod speaks pod protocol 1, and its caller 2")


@pytest.mark.parametrize(("sent", "number"), [((), 1), ((("kvrelay-pod-protocol", "3"),), 3)])
async def test_a_pod_refuses_every_call_of_another_protocol(cluster, sent, number):
    async with rpc.Dialer().open((await cluster.pod("decode")).address) as channel:
        for call in (
            pod_pb2_grpc.PodStub(channel).Watch(pod_pb2.WatchRequest(), metadata=sent),
            pod_pb2_grpc.DecodeStub(channel).Serve(metadata=sent),
            pod_pb2_grpc.PrefillStub(channel).Lease(metadata=sent),
        ):
            assert await call.code() is grpc.StatusCode.FAILED_PRECONDITION
            assert f"the pod speaks pod protocol 2, and its caller {number}" in await call.details()


async def test_the_status_has_the_routers_version_and_each_connected_pods(cluster):
    prefill, decode = await cluster.pod("prefill"), await cluster.pod("decode")
    await prefill.stop()
    decode.pod.info = replace(decode.pod.info, version="9.9")
    _, status = await (await cluster.router(prefill, decode)).get("/status")
    assert status["version"] == metadata.version("kvrelay")
    assert [(pod["version"], pod["ready"]) for pod in status["pods"]] == [(None, False), ("9.9", True)]


def test_the_command_prints_its_version():
    done = CliRunner().invoke(app, ["--version"])
    assert (done.exit_code, done.output) == (0, f"kvrelay {metadata.version('kvrelay')} (pod protocol 2)\n")
