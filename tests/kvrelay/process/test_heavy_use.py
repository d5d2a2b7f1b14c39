"""One real server, short of descriptors and with nobody reading its output, under legal but heavy use."""

import contextlib
import fcntl
import http.client
import json
import os
import resource
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks import oversized
from kvrelay import Client, RequestError, Sampling
from kvrelay_protos.v1 import inference_pb2, inference_pb2_grpc
from support.checkpoints import CONTEXT, ENGLISH, copy_with
from support.metrics import Metrics
from support.processes import DEADLINE_S, DIRECT, Processes, free_port, wait_until

pytestmark = pytest.mark.slow

LIMIT = 256
REASON = f"too many connections for the server's limit of {LIMIT} open files"
SHORT = Sampling(max_tokens=2, ignore_eos=True)
LONG = Sampling(max_tokens=1000, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Its stdout and stderr are one pipe, which is full before it starts.

    The model's context is so long that a prompt's characters alone don't show that it can't fit.
    """
    model = copy_with(tiny, tmp_path_factory.mktemp("long") / "model", max_position_embeddings=1 << 22)
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    port, http_port = free_port(), free_port()
    with Processes(tmp_path_factory.mktemp("heavy")) as processes, os.fdopen(reading) as output:
        server = processes.start_other(
            *("sh", "-c", f'ulimit -Sn 64 && ulimit -Hn {LIMIT} && exec "$@"', "sh", processes.program),
            *(
                "serve",
                model,
                f"--kv-cache-tokens={CONTEXT}",
                f"--port={port}",
                f"--http-port={http_port}",
                "--log-format=json",
            ),
            stdout=writing,
            stderr=writing,
        )
        os.close(writing)
        server.output, server.port, server.http_port = output, port, http_port
        server.grpc, server.http = f"127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
        wait_until(lambda: server.poll() is not None or is_ready(server))
        yield server


def is_ready(server):
    with contextlib.suppress(OSError), DIRECT.open(f"{server.http}/readyz", timeout=DEADLINE_S):
        return True


def metric(server, name):
    with DIRECT.open(f"{server.http}/metrics") as reply:
        return Metrics(reply.read().decode())(name)


def connect(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=DEADLINE_S)
    connection.connect()
    return connection


def complete(connection, **changes):
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1} | changes))
    reply = connection.getresponse()
    return reply.status, json.load(reply)


@contextlib.contextmanager
def crowded(server, port):
    """Idle connections to `port` take every descriptor that the server gives to clients, and ask for more."""
    idle = server.num_fds()
    with contextlib.ExitStack() as stack:
        for _ in range(LIMIT - idle + 8):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", port), DEADLINE_S))
        while last.recv(4096):  # until the server hangs up
            pass
        yield
    wait_until(lambda: server.num_fds() <= idle)


def test_router_and_pods_raise_their_soft_limit_to_the_hard_one(server):
    limits = [each.rlimit(resource.RLIMIT_NOFILE) for each in (server, *server.children())]
    assert len(limits) >= 3
    assert set(limits) == {(LIMIT, LIMIT)}


@pytest.mark.parametrize("port", ["http_port", "port"])
def test_past_the_limit_new_clients_are_told_why_and_old_ones_and_probes_are_served(server, port):
    with Client(server.grpc) as old, contextlib.closing(connect(server)) as old_http:
        expected, stream = old.generate("a", LONG), old.stream("a", LONG)
        first = next(stream)
        (decode,) = (pod for pod in server.children() if "decode" in pod.cmdline())
        decode.suspend()  # so that the stream is still live when the server is full
        with crowded(server, getattr(server, port)):
            decode.resume()
            with contextlib.closing(connect(server)) as new_http:
                status, body = complete(new_http)
            assert (status, REASON in body["error"]["message"]) == (503, True)
            with grpc.insecure_channel(server.grpc, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                assert health.status == health.SERVING
                with pytest.raises(grpc.RpcError, match=rf"(?s)UNAVAILABLE.*{REASON}"):
                    inference_pb2_grpc.InferenceStub(channel).Tokenize(inference_pb2.TokenizeRequest())
            assert is_ready(server)

            assert complete(old_http)[0] == 200
            assert old.tokenize("a")
            assert len(old.generate(ENGLISH, SHORT).token_ids) == 2
            deltas = [first, *stream]
            assert tuple(token for delta in deltas for token in delta.token_ids) == expected.token_ids
            assert deltas[-1].trace.migrations == 0
    with contextlib.closing(connect(server)) as new_http:
        assert complete(new_http)[0] == 200


def test_each_client_of_a_burst_past_the_limit_gets_an_answer(server):
    idle, count = server.num_fds(), 2 * LIMIT
    with contextlib.ExitStack() as stack:
        server.suspend()  # so that they all arrive at once
        try:
            connections = [stack.enter_context(contextlib.closing(connect(server))) for _ in range(count)]
            for connection in connections:
                connection.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 1}')
        finally:
            server.resume()
        statuses = [connection.getresponse().status for connection in connections]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= LIMIT * 3 // 4 - idle
    wait_until(lambda: server.num_fds() <= idle)


def test_a_prompt_of_8_mb_is_refused_within_200_mib_on_every_api(server):
    text, idle = ENGLISH * (8_000_000 // len(ENGLISH)), server.memory_info().rss
    for api, send in oversized.ways_to_send(server.http, server.grpc, text).items():
        refusal, _, peak = oversized.cost_of(send, server)
        assert f"come to more than the limit of {CONTEXT} tokens" in refusal, api
        assert peak - idle < 200 << 20, api


def test_refused_prompts_do_not_pile_up_in_memory(server):
    text, before = "\N{SLIGHTLY SMILING FACE}" + "a" * 8_000_000, server.memory_info().rss  # 32 MB in Python
    with Client(server.grpc) as client:
        for _ in range(8):
            with pytest.raises(RequestError, match="8000001 characters"):
                client.generate(text)
    assert server.memory_info().rss - before < 4 * 32e6


def test_lines_that_nobody_reads_are_dropped_and_counted_and_the_log_says_so_when_it_is_read_again(server):
    name, num_sent = "kvrelay_router_dropped_log_lines_total", 0
    with contextlib.closing(connect(server)) as connection:
        while not metric(server, name):
            for _ in range(100):  # JSON spells each of these characters in 12, which makes for long lines
                assert complete(connection, max_tokens=-2, request_id="\N{ROCKET}" * 200)[0] == 400
            num_sent += 100
            assert num_sent < 10_000
        assert complete(connection, request_id="the last")[0] == 200
    assert metric(server, "kvrelay_pod_dropped_log_lines_total") == 0

    gaps = []
    for line in map(json.loads, filter(str.strip, server.output)):
        gaps += [line["lines"]] if line["message"].startswith("Dropped log lines") else []
        if line.get("client_id") == "the last":
            break
    assert gaps == [metric(server, name)]
