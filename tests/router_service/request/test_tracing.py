"""Every exporter here gets an endpoint that its test has opened."""

import asyncio
import json
import os
import socket
import sys
import threading
import time

import aiohttp
import grpc
import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from kvrelay import RequestError, Sampling
from kvrelay_core.access import Guard
from kvrelay_core.errors import SetupError
from kvrelay_protos.v1 import inference_pb2, inference_pb2_grpc
from router_service.request.tracing import Tracer, open_tracer, wanted_protocol
from support.chats import CHAT
from support.checkpoints import ENGLISH, random_prompt
from support.cluster import until
from support.otlp import Receiver

TRACE_ID, CLIENT_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{CLIENT_SPAN}-01"
SECRET = "xyzzy"
ENDPOINT, PROTOCOL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL"
SHORT = Sampling(max_tokens=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def no_other_collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
def trace(receiver, monkeypatch):
    """Has a router trace to the receiver. Returns a function that waits for all of its spans."""

    def trace(router, protocol="grpc"):
        monkeypatch.setenv(ENDPOINT, receiver.endpoints[protocol])
        monkeypatch.setenv(PROTOCOL, protocol)
        router.router.monitor.tracer = tracer = open_tracer("tiny")

        async def finish():
            await until(lambda: not router.router.admission.num_requests)
            await asyncio.to_thread(tracer._provider.shutdown)

        return finish

    return trace


async def post(url, body, **headers):
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        return await response.json()


def start_router(processes, tiny, pods, variables):
    flags = [f"--{pod.role}={pod.address}" for pod in pods]
    return processes.start(
        "router", tiny, *flags, "--prefill-chunk-size=64", "--log-format=json", env=variables
    )


def fields_of(caplog, message):
    return [record.fields for record in caplog.records if record.msg == message]


async def test_a_split_request_that_survives_a_failover_is_one_connected_trace(
    cluster, processes, tiny, receiver, caplog
):
    caplog.set_level("INFO")
    prefill, first, second = [await cluster.pod(role) for role in ("prefill", "decode", "decode")]
    variables = {
        ENDPOINT: receiver.endpoints["http/protobuf"],
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_RESOURCE_ATTRIBUTES": "team=blue",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=7",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",  # so only the router's exit sends them
    }
    router = start_router(processes, tiny, [prefill, first, second], variables)
    url, began = await asyncio.to_thread(router.url), time.time_ns()
    first.hold_at(5)
    messages = [{"role": "user", "content": SECRET + ENGLISH}]
    body = {"messages": messages, "max_tokens": 20, "ignore_eos": True, "stop": SECRET, "temperature": 0.5}
    asking = asyncio.create_task(post(url + CHAT, body, traceparent=TRACEPARENT))
    await until(lambda: first.is_held and first.pod.meters.totals["generated_tokens"] >= 5)
    await first.stop()
    reply = await asking
    router.terminate()
    await asyncio.to_thread(router.wait)

    (root,) = receiver.children(CLIENT_SPAN)
    steps = receiver.children(root.id)
    assert [span.name for span in steps] == ["prepare", "route", "attempt", "failover", "attempt"]
    lost, resumed = (receiver.children(attempt.id) for attempt in steps[2::2])
    assert len(receiver.spans) == 1 + len(steps) + len(lost) + len(resumed)
    assert {span.trace_id for span in receiver.spans} == {TRACE_ID}
    assert [span for span in receiver.spans if span.is_error] == [steps[2]]
    assert began < root.start < root.end < time.time_ns()
    for parent in (root, *steps):
        assert all(
            parent.start <= each.start <= each.end <= parent.end for each in receiver.children(parent.id)
        )

    def tokens(spans, name):
        return [span.attributes["kvrelay.tokens"] for span in spans if span.name == name]

    for spans, decode in ((lost, first), (resumed, second)):
        assert {(span.name, span.attributes["kvrelay.pod"]) for span in spans} == {
            *((name, prefill.address) for name in ("queue", "prefill")),
            *((name, decode.address) for name in ("queue", "transfer", "decode")),
        }
    num_prompt = reply["usage"]["prompt_tokens"]
    assert tokens(lost, "prefill") == reply["kvrelay"]["chunks"]
    assert tokens(lost + resumed, "prefill") == prefill.forwards
    assert (len(prefill.forwards) > 2, tokens(lost, "transfer")) == (True, [num_prompt - 1])
    assert sum(tokens(lost + resumed, "decode")) == 20

    assert (root.name, root.resource["service.name"], root.resource["team"]) == (
        f"chat {tiny}",
        "mine",
        "blue",
    )
    assert receiver.headers["x-tenant"] == "7"
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.max_tokens": 20,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": num_prompt,
        "gen_ai.usage.output_tokens": 20,
        "kvrelay.outcome": "finished",
        "kvrelay.migrations": 1,
    }
    assert {name: root.attributes[name] for name in expected} == expected
    conventions = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
    assert {name for name in root.attributes if not name.startswith("kvrelay.")} <= conventions
    assert SECRET.encode() not in receiver.data

    lines = [line for line in map(json.loads, router.log().splitlines()) if "request_id" in line]
    lines += fields_of(caplog, "Prefill ended") + fields_of(caplog, "Decode ended")
    assert [line["trace_id"] for line in lines] == [TRACE_ID] * 6


async def test_a_collector_that_hangs_delays_no_request_and_no_exit(cluster, processes, tiny):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        variables = {
            ENDPOINT: f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "9999",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        router = start_router(processes, tiny, [await cluster.pod("decode")], variables)
        url = await asyncio.to_thread(router.url)
        for _ in range(10):
            assert (await post(f"{url}/v1/completions", {"prompt": "A", "max_tokens": 1}))["choices"]
        router.terminate()
        assert await asyncio.to_thread(router.wait, 25) == 0  # the SDK by itself would wait for 30 s
    assert "Queue full" in router.log()
    assert "Traceback" not in router.log()


async def test_a_grpc_call_continues_its_trace_and_shows_a_failed_transfer(cluster, receiver, trace):
    prefill, decode, router = await cluster.pair(chunk_size=64)
    finish = trace(router)
    prefill.allow(1)
    request = inference_pb2.GenerateRequest(token_ids={"ids": random_prompt(200)}, sampling={"max_tokens": 2})
    async with grpc.aio.insecure_channel(router.addresses.grpc) as channel:
        call = inference_pb2_grpc.InferenceStub(channel).Generate(
            request, metadata=[("traceparent", TRACEPARENT)]
        )
        await until(lambda: prefill.pod.meters.totals["transfer_sent_bytes"])
        await prefill.stop()
        _ = [message async for message in call]
    await finish()
    (root,) = receiver.children(CLIENT_SPAN)
    assert (root.name, root.resource["service.name"], root.is_error) == (
        "text_completion tiny",
        "kvrelay",
        False,
    )
    assert [span.name for span in receiver.spans if span.is_error] == ["transfer"]
    spans = [span for span in receiver.children(receiver.children(root.id)[-1].id) if span.name == "prefill"]
    own = [
        span.attributes["kvrelay.tokens"]
        for span in spans
        if span.attributes["kvrelay.pod"] == decode.address
    ]
    assert own == decode.forwards != []


async def test_each_way_to_end_gives_one_root_span_with_its_outcome(cluster, receiver, trace):
    router = await cluster.router(decode := await cluster.pod("decode"), failover_seconds=0)
    finish, url = trace(router, "http/protobuf"), f"http://{router.addresses.http}/v1/completions"
    await post(url, {"prompt": ["A", "B"], "max_tokens": 2, "ignore_eos": True}, traceparent="nonsense")
    await post(url, {"prompt": "A", "temperature": SECRET})
    gate, stream = decode.hold_at(2), router.client.stream("A", Sampling(ignore_eos=True))
    await anext(stream)
    await stream.aclose()
    await until(lambda: not router.router.admission.num_requests)
    gate.set()
    await decode.stop()
    await until(lambda: not router.router.ready)
    await post(url, {"prompt": "A"})
    await finish()
    both, refused, _, unserved = roots = receiver.children("")
    assert [(span.attributes["kvrelay.outcome"], span.is_error) for span in roots] == [
        ("finished", False),
        ("invalid", False),
        ("cancelled", False),
        ("unavailable", True),
    ]
    assert both.attributes["gen_ai.usage.output_tokens"] == 4
    assert [span.name for span in receiver.children(both.id)].count("attempt") == 2
    assert (refused.name, refused.attributes["kvrelay.refusal.field"]) == (
        "POST /v1/completions",
        "temperature",
    )
    assert [span.name for span in receiver.children(unserved.id)] == ["prepare", "route"]
    assert SECRET.encode() not in receiver.data


async def test_pods_time_nothing_for_a_request_that_is_not_sampled(
    cluster, receiver, trace, caplog, monkeypatch
):
    caplog.set_level("INFO")
    for service in ("decode_service.request", "prefill_service.servicer"):
        monkeypatch.delattr(f"{service}.Stopwatch")
    _, _, router = await cluster.pair()
    await router.client.generate(random_prompt(200), SHORT)
    finish = trace(router)
    body = {"prompt": random_prompt(200, 1), "max_tokens": 1}
    await post(f"http://{router.addresses.http}/v1/completions", body, traceparent=TRACEPARENT[:-1] + "0")
    await finish()
    assert not receiver.spans
    assert [fields.get("trace_id") for fields in fields_of(caplog, "Request ended")] == [None, TRACE_ID]


@pytest.mark.parametrize(("role", "num_tokens"), [("prefill", 200), ("decode", 20)])
async def test_no_phase_is_negative_if_the_engine_begins_a_job_at_once(
    cluster, receiver, trace, monkeypatch, role, num_tokens
):
    prefill, decode, router = await cluster.pair()
    running, has_begun = prefill if role == "prefill" else decode, threading.Event()
    running.before_step, submit = lambda plan: has_begun.set(), running.pod.submit

    def submit_and_fall_behind(*arguments):
        submit(*arguments)
        assert has_begun.wait(60)

    monkeypatch.setattr(running.pod, "submit", submit_and_fall_behind)
    finish = trace(router)
    await router.client.generate(random_prompt(num_tokens), SHORT)
    await finish()
    own = {span.name for span in receiver.spans if span.attributes.get("kvrelay.pod") == running.address}
    assert own >= {"queue", "prefill"}
    assert [span.name for span in receiver.spans if span.end < span.start] == []


async def test_the_level_debug_logs_each_phase(cluster, caplog):
    prefill, _, router = await cluster.pair(chunk_size=128)
    for package in ("router_service", "prefill_service", "decode_service"):
        caplog.set_level("DEBUG", package)
    await router.client.generate(random_prompt(200), SHORT)
    await cluster.idle()
    phases = fields_of(caplog, "Phase ended")
    assert " ".join(each["phase"] for each in phases) == (
        "prepare route queue queue prefill prefill transfer decode attempt"
    )
    assert f"The prefill pod {prefill.address}" in phases[1]["note"]
    assert len(fields_of(caplog, "Prefill began")) == len(fields_of(caplog, "Decode began")) == 1


async def test_a_refusals_log_line_has_its_status_and_field_but_not_its_reason(cluster, caplog):
    caplog.set_level("INFO")
    router, locked = await cluster.router(max_requests=1), await cluster.router(guard=Guard(["key"]))
    messages = [{"role": "user", "content": "Hi"}]
    await router.post("/v1/completions", prompt="A", top_p=7)
    await router.post("/v1/completions", prompt="A", guided_json={"type": SECRET})
    await router.post("/v1/completions", prompt="A", model=SECRET)
    await router.post(CHAT, messages=[{"content": "Hi"}])
    await router.post("/v1/messages", messages=messages, max_tokens=-1)
    await locked.post(CHAT, messages=messages)
    for each in (router, locked):
        with pytest.raises(RequestError):
            await each.client.generate("A", Sampling(top_p=7))
    with router.router.admission.hold(is_straggler=False):
        await router.post(CHAT, messages=messages)
    lines = fields_of(caplog, "Request refused")
    assert [(line["status"], line.get("field")) for line in lines] == [
        (400, "top_p"),
        (400, "guided_json"),
        (404, "model"),
        (400, "messages[0].role"),
        (400, "max_tokens"),
        (401, None),
        ("INVALID_ARGUMENT", "top_p"),
        ("UNAUTHENTICATED", None),
        (429, None),
    ]
    assert SECRET not in str(lines)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OTEL_SERVICE_NAME": "a", ENDPOINT: ""}, None),
        ({ENDPOINT: "http://a:4318"}, "http/protobuf"),
        ({ENDPOINT: "http://a:4317/"}, "grpc"),
        ({ENDPOINT: "http://a:4317", PROTOCOL: "http/protobuf"}, "http/protobuf"),
        ({ENDPOINT: "http://a", PROTOCOL: "http/json", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "GRPC"}, "grpc"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://a/v1/traces"}, "http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "http/protobuf"),
        ({ENDPOINT: "http://a", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({ENDPOINT: "http://a", "OTEL_SDK_DISABLED": "TRUE"}, None),
    ],
)
def test_the_standard_variables_choose_the_protocol(variables, expected):
    assert wanted_protocol(variables) == expected


@pytest.mark.parametrize(("name", "value"), [(PROTOCOL, "http/json"), ("OTEL_TRACES_EXPORTER", "zipkin")])
def test_a_choice_that_is_not_offered_is_named(name, value):
    with pytest.raises(SetupError, match=f"^{name} must be .*, not {value}$"):
        wanted_protocol({ENDPOINT: "http://a", name: value})


async def test_without_the_extra_a_router_warns_and_runs(receiver, monkeypatch, caplog):
    monkeypatch.setenv(ENDPOINT, receiver.endpoints["grpc"])
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "router_service.request.spans", raising=False)
    assert type(open_tracer("tiny")) is Tracer
    assert "kvrelay[otel]" in caplog.text
