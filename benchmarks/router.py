"""How many tokens a second one router can carry: its tokens over its own CPU time, which one core bounds."""

import argparse
import asyncio
import contextlib
import functools
import json
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import uvloop
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from benchmarks import engine, servers, tiny
from benchmarks.paced_pod import paced_pod
from benchmarks.race import print_table
from kvrelay import AsyncClient, Sampling
from kvrelay_core import rpc
from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Identity, Load, PodInfo, Report
from kvrelay_core.settings import Role, RouterSettings
from kvrelay_protos.v1 import inference_pb2, inference_pb2_grpc
from router_service.fleet.placement import place
from router_service.fleet.registry import Registry

_STREAMS, _TOKENS = 128, 200
_OFFERED_RATE = 60_000  # tokens a second from the paced pod, which is more than a router can carry
_SAMPLING: dict[str, Any] = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}

# Streams the answer to a prompt, and returns the number of tokens that came one by one.
_Ask = Callable[[str], Awaitable[int]]
_Connect = Callable[[servers.Server], contextlib.AbstractAsyncContextManager[_Ask]]


def run(args: argparse.Namespace) -> None:
    """The toy model leaves a router time to write each token alone. The paced pod shows a full router."""
    apis: dict[str, _Connect] = {
        "gRPC, Python client": _grpc,
        "gRPC, without accepts_batches": _grpc_stub,
        "OpenAI completions": functools.partial(_openai, chat=False),
        "OpenAI chat": functools.partial(_openai, chat=True),
        "vLLM's gRPC": _vllm,
    }

    def median_rates(router: servers.Server) -> list[float]:
        rounds = [[uvloop.run(_rate(router, api)) for api in apis.values()] for _ in range(args.rounds)]
        return [statistics.median(rates) for rates in zip(*rounds, strict=True)]

    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        model = tiny.make_tiny(Path(folder))
        (model / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
        with servers.kvrelay("serve", str(model), "--prefill-pods=0", "--threads=1") as router:
            behind_model = median_rates(router)
        with (
            paced_pod(model, _STREAMS / _OFFERED_RATE) as pod,
            servers.kvrelay("router", str(model), f"--decode={pod}") as router,
        ):
            behind_paced = median_rates(router)
    print_table(
        [
            f"Tokens for each second of the router's CPU time, {_STREAMS} streams",
            "From a toy model",
            f"Offered {_OFFERED_RATE:,} a second",
        ],
        [list(row) for row in zip(apis, behind_model, behind_paced, strict=True)],
    )
    print_table(
        ["Pods", "Microseconds to place a 2048-token prompt"], [[n, _placing_us(n)] for n in (2, 20, 200)]
    )


async def _rate(router: servers.Server, connect: _Connect) -> float:
    async with connect(router) as ask:
        before = sum(router.process.cpu_times()[:2])
        counts = await asyncio.gather(*(ask(f"Stream {at}") for at in range(_STREAMS)))
    seconds: float = sum(router.process.cpu_times()[:2]) - before
    if set(counts) != {_TOKENS}:
        raise RuntimeError(f"streams of {_TOKENS} tokens brought {min(counts)} to {max(counts)}")
    return sum(counts) / seconds


@contextlib.asynccontextmanager
async def _grpc(router: servers.Server) -> AsyncIterator[_Ask]:
    async def ask(prompt: str) -> int:
        return len([delta async for delta in client.stream(prompt, Sampling(**_SAMPLING), timeout=600)])

    async with AsyncClient(router.address) as client:
        yield ask


@contextlib.asynccontextmanager
async def _grpc_stub(router: servers.Server) -> AsyncIterator[_Ask]:
    async def ask(prompt: str) -> int:
        request = inference_pb2.GenerateRequest(text=prompt, sampling=inference_pb2.Sampling(**_SAMPLING))
        return len([response async for response in stub.Generate(request, timeout=600)])

    async with grpc.aio.insecure_channel(router.address, rpc.CHANNEL_OPTIONS) as channel:
        stub = inference_pb2_grpc.InferenceStub(channel)
        yield ask


@contextlib.asynccontextmanager
async def _openai(router: servers.Server, *, chat: bool) -> AsyncIterator[_Ask]:
    async def ask(prompt: str) -> int:
        body = _SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        async with session.post(f"/v1{'/chat' * chat}/completions", json=body) as response:
            events = [json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]
        return sum(len(event["choices"]) for event in events)

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(router.url, connector=connector, raise_for_status=True) as session:
        yield ask


@contextlib.asynccontextmanager
async def _vllm(router: servers.Server) -> AsyncIterator[_Ask]:
    async def ask(prompt: str) -> int:
        request = vllm_engine_pb2.GenerateRequest(text=prompt, sampling_params=_SAMPLING, stream=True)
        return sum([response.HasField("chunk") async for response in stub.Generate(request, timeout=600)])

    async with grpc.aio.insecure_channel(router.address, rpc.CHANNEL_OPTIONS) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)  # type: ignore[no-untyped-call]
        yield ask


def _placing_us(num_pods: int) -> float:
    """Every pod has the first half of the prompt."""
    registry, prompt, times = Registry(""), engine.random_prompt(2048, 1000), []
    hashes = PageHashes(prompt, 16)
    roles: list[Role] = ["prefill", "decode"]
    for role in roles * (num_pods // 2):
        info = PodInfo(role, str(len(registry.pods)), Identity("", "", "", 16, "", "", ""), 4096)
        registry.apply(
            registry.add(role, ""), Report(0, Load(), tuple(hashes[page] for page in range(64)), info=info)
        )
    for _ in range(200):
        started = time.perf_counter()
        place(prompt, registry.ready("decode"), registry.ready("prefill"), RouterSettings(), reads_cache=True)
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)
