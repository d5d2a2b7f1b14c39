"""The commands as users run them: real processes, signals and sockets."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import Client, Sampling
from support.checkpoints import SMOLLM2, copy_with, random_prompt
from support.processes import free_port, has_ended, wait_until

ENDLESS = Sampling(ignore_eos=True)


def all_idle(server):
    return all(
        not (pod["running"] or pod["waiting"] or pod["routed"] or pod["pages"]["held"])
        for pod in server.pods()
    )


@pytest.mark.slow
def test_the_demo_streams_an_answer_through_both_pods(tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "demo.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "water" in done.stdout.split("this year.")[1].lower()
    assert "sent the KV pages of" in done.stdout


def test_serve_generate_status_and_ctrl_c(processes):
    server = processes.start("serve", SMOLLM2)
    ask = ["generate", "--address", server.address(), "--temperature=0"]
    assert processes.run(*ask, "What is the capital of France?").stdout == "The capital of France is Paris.\n"

    answer = json.loads(
        processes.run(*ask, "--raw", "--json", "--max-tokens=2", "one two three " * 30 + "one").stdout
    )
    assert list(answer) == ["text", "reasoning", "token_ids", "finish_reason", "usage", "trace"]
    assert (answer["text"], answer["finish_reason"]) == (" two three", "length")
    assert answer["usage"] == {"prompt_tokens": 91, "completion_tokens": 2, "cached_tokens": 0}
    assert (answer["trace"]["placement"], answer["trace"]["transferred_tokens"]) == ("remote", 90)

    refused = processes.run(*ask, "--max-tokens=9000", "Hi")
    assert (refused.returncode, refused.stderr[:40]) == (1, "kvrelay: max_tokens must be from 0 to 81")
    status = processes.run("status", "--url", server.url())
    assert status.returncode == 0
    assert all(word in status.stdout for word in (SMOLLM2, answer["trace"]["prefill_pod"], "decode"))

    pods = server.children()
    assert len(pods) == 2
    assert not any("libtorch" in mapping.path for mapping in server.memory_maps())
    with Client(server.address()) as client:
        assert client.model_info().name == SMOLLM2
        stream = client.stream(client.tokenize("Once upon a time"), ENDLESS)
        next(stream)
        os.killpg(server.pid, signal.SIGINT)
        assert server.wait() == 0
    assert all(map(has_ended, pods))
    usual = (" INFO ", "Fetching", "outcome=unavailable")  # the last is the stream that Ctrl-C cut off
    assert all(any(word in line for word in usual) for line in server.log().splitlines() if line)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_pods_are_starting_leaves_no_process(processes, tiny, number):
    server = processes.start("serve", tiny)
    wait_until(lambda: len(server.children()) == 2)
    pods = server.children()
    server.send_signal(number)
    wait_until(lambda: all(map(has_ended, [server, *pods])))
    assert "Traceback" not in server.log()


def test_serve_restarts_pods_that_die_and_a_stream_waits_for_them(processes, tiny):
    server = processes.start("serve", tiny, "--page-size=4", env={"KVRELAY_KV_CACHE_TOKENS": "6000"})
    assert [pod["pages"]["total"] for pod in server.pods()] == [1500, 1500]
    prompt, sampling = random_prompt(200), Sampling(max_tokens=3000, seed=1, ignore_eos=True)
    with Client(server.address()) as client:
        stream = client.stream(prompt, sampling)
        deltas = [next(stream)]
        for pod in server.children():
            pod.kill()
        deltas += stream
        assert deltas[-1].trace.migrations == 1
        assert [delta.token_ids[0] for delta in deltas] == list(client.generate(prompt, sampling).token_ids)
        wait_until(lambda: [pod["ready"] for pod in server.pods()] == [True, True])
        assert client.generate(random_prompt(200, 1), Sampling(max_tokens=1)).trace.placement == "remote"
    server.logged("A prefill pod ended, killed by signal 9. Starting it again")
    pods = server.children()
    server.terminate()
    assert (server.wait(), [*map(has_ended, pods)]) == (0, [True, True])


@pytest.fixture
def apart(processes, tiny):
    """A router that starts before its pods. Each process hashes strings in its own way."""
    ports = {role: free_port() for role in ("prefill", "decode")}
    addresses = [f"--{role}=127.0.0.1:{port}" for role, port in ports.items()]
    router = processes.start("router", tiny, *addresses, env={"PYTHONHASHSEED": "1"})
    assert processes.run("status", "--url", router.url()).returncode == 1
    pods = [
        processes.start(role, tiny, f"--port={port}", "--threads=1", env={"PYTHONHASHSEED": str(port)})
        for role, port in ports.items()
    ]
    wait_until(lambda: all(pod["ready"] for pod in router.pods()))
    return router, *pods


def test_a_chunk_size_changes_because_the_decode_pod_reports_another_load(processes, tiny, apart):
    router, prefill, decode = apart
    # The load comes through another router, so this one can learn of it only from the pod's reports.
    other = processes.start("router", tiny, "--decode", decode.address())
    with Client(router.address()) as client, Client(other.address()) as neighbour:
        live = neighbour.stream([5], ENDLESS)
        next(live)
        wait_until(lambda: router.pods()[1]["running"])
        long = client.stream(random_prompt(20001), Sampling(max_tokens=1, prompt_logprobs=0))
        next(long)  # the first chunk's scores
        prefill.suspend()
        live.close()
        wait_until(lambda: not other.pods()[0]["routed"] and other.pods()[0]["running"] == 1)
        prefill.resume()
        chunks = list(long)[-1].trace.chunks
        assert (chunks[0], chunks[-2], sum(chunks)) == (512, 2048, 20000)

        again = client.generate(random_prompt(20001), Sampling(max_tokens=1))
        assert (again.trace.placement, again.usage.cached_tokens) == ("local", 20000)
    wait_until(lambda: all_idle(router))


def test_a_frozen_prefill_pod_leaves_the_decode_pod_alive_and_streaming(apart):
    router, prefill, decode = apart
    sampling = Sampling(max_tokens=20, seed=1, ignore_eos=True)
    with Client(router.address()) as client, grpc.insecure_channel(decode.address()) as channel:
        expected = client.generate("Hello", sampling)
        long = client.stream(random_prompt(20000), Sampling(max_tokens=1, prompt_logprobs=0))
        next(long)
        prefill.suspend()
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="liveness"))
        assert check.status == health_pb2.HealthCheckResponse.SERVING
        assert client.generate("Hello", sampling).choices == expected.choices
        assert [(pod["ready"], pod["routed"]) for pod in router.pods()] == [(False, 1), (True, 1)]
        long.close()
        prefill.resume()
    wait_until(lambda: all_idle(router))
    for process in apart:
        process.terminate()
        assert process.wait() == 0
        assert "Traceback" not in process.log()


def test_mixing_up_the_two_ports_is_explained(processes, tiny):
    router = processes.start("router", tiny, f"--decode=127.0.0.1:{free_port()}")
    assert "may be the gRPC port" in processes.run("status", "--url", router.address()).stderr
    assert processes.run("generate", "Hi", "--address", router.url().removeprefix("http://")).returncode == 1
    router.logged("gRPC clients want --port")
    assert "Traceback" not in router.log()


def assert_one_message(process, *words):
    assert process.wait() == 1
    (message,) = (line for line in process.log().splitlines() if " INFO " not in line)
    assert message.startswith("kvrelay: ")
    assert all(word in message for word in words)


@pytest.mark.parametrize(
    ("command", "flag"),
    [("serve", "--port"), ("serve", "--http-port"), ("decode", "--port"), ("decode", "--http-port")],
)
def test_a_taken_port_gets_one_message(processes, tiny, command, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = str(taken.getsockname()[1])
        assert_one_message(processes.start(command, tiny, flag, port), port, flag, "in use")


def test_a_bad_checkpoint_gets_one_message(processes, tiny, tmp_path):
    mamba = copy_with(tiny, tmp_path / "a", model_type="mamba", architectures=["MambaForCausalLM"])
    assert_one_message(processes.start("serve", mamba), "MambaForCausalLM", "kvrelay runs ", " llama, ")
    assert_one_message(processes.start("prefill", "./absent"), "./absent is not a folder")
    offline = processes.start("decode", "kvrelay/absent", env={"HF_HUB_OFFLINE": "1"})
    assert_one_message(offline, "kvrelay/absent", "Hugging Face")
    weights = copy_with(tiny, tmp_path / "b") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_one_message(processes.start("serve", weights.parent), f"{weights} is truncated")


@pytest.mark.parametrize("arguments", [["generate", "Hi", "--address"], ["status", "--url"]])
def test_a_router_that_is_not_there_gets_one_message(processes, arguments):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = processes.run(*arguments, f"127.0.0.1:{unheard.getsockname()[1]}")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert arguments[-1] in done.stderr
