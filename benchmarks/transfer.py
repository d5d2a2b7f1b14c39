"""The speed of each KV transport beside a bare socket's, and how much of it prefill hides."""

import argparse
import contextlib
import os
import socket
import statistics
import threading
import time
from pathlib import Path

from benchmarks import engine, servers
from benchmarks.race import print_table
from kvrelay import Client, Sampling
from kvrelay_core import machine

_PROMPT_TOKENS = 2049  # whole pages, so that the second transfer computes nothing
_POOL_TOKENS = 2080  # so that later rounds reuse pages, as in a pod that has run for a while
_TRANSPORTS = {
    "gRPC": ("grpc", "all"),
    "Shared memory": ("auto", "all"),
    "NIXL": ("nixl", "all"),
    "NIXL over TCP": ("nixl", "tcp,self"),
}
_RECEIVED = [f"kvrelay_pod_transfer_{name}_total" for name in ("received_bytes", "receive_seconds")]


def run(args: argparse.Namespace) -> None:
    """One decode pod gets a prompt as it is computed. A second then gets it from the prefill pod's cache."""
    with contextlib.ExitStack() as stack:
        deployments = [_deploy(stack, args.model, *each) for each in _TRANSPORTS.values()]
        first, *rounds = ([_round(*each) for each in deployments] for _ in range(1 + args.rounds))
    rows = []
    for index, name in enumerate(_TRANSPORTS):
        ours, bare, exposed_ms, hidden = map(
            statistics.median, zip(*(each[index] for each in rounds), strict=True)
        )
        ratios = sorted(each[index][0] / each[0][0] for each in rounds)
        against = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        rows.append(
            [name, ours / 1e9, against, first[index][0] / 1e9, bare / 1e9, exposed_ms, f"{hidden:.0%}"]
        )
    print_table(
        [
            "Transport",
            "GB/s",
            "Against gRPC",
            "First transfer",
            "Bare socket",
            "ms beyond the prefill",
            "Hidden",
        ],
        rows,
    )


def _deploy(
    stack: contextlib.ExitStack, model: str, transport: str, networks: str
) -> tuple[servers.Server, list[servers.Server]]:
    """Return the prefill pod, and a router for each decode pod."""
    cores, pods = machine.allowed_cores(), []
    flags = ["--threads=1", f"--kv-cache-tokens={_POOL_TOKENS}", f"--transfer={transport}"]
    os.environ["UCX_TLS"] = networks
    for role, core in (("prefill", cores[0]), ("decode", cores[-1]), ("decode", cores[-1])):
        pods.append(stack.enter_context(servers.kvrelay(role, model, *flags)))
        for thread in pods[-1].process.threads():
            os.sched_setaffinity(thread.id, [core])
    prefill, *decodes = pods
    flags = [f"--prefill={prefill.address}", "--prefill-chunk-size=512", "--local-prefill-tokens=0"]
    return prefill, [
        stack.enter_context(servers.kvrelay("router", model, *flags, f"--decode={pod.address}"))
        for pod in decodes
    ]


def _round(prefill: servers.Server, routers: list[servers.Server]) -> tuple[float, float, float, float]:
    prompt, computed = engine.random_prompt(_PROMPT_TOKENS, 1000), [_thread_seconds(prefill)]
    transfers = []
    for router in routers:
        before = list(map(router.metric, _RECEIVED))
        with Client(router.address) as client:
            assert (
                client.generate(prompt, Sampling(max_tokens=1)).trace.transferred_tokens == _PROMPT_TOKENS - 1
            )
        transfers.append([router.metric(name) - old for name, old in zip(_RECEIVED, before, strict=True)])
        computed.append(_thread_seconds(prefill))
    (num_bytes, overlapped), (_, alone) = transfers
    exposed = overlapped - max(
        computed[1][thread] - before for thread, before in computed[0].items() if thread in computed[1]
    )
    return (
        num_bytes / alone,
        _socket_rate(int(num_bytes)),
        1000 * exposed,
        min(1, max(0, 1 - exposed / alone)),
    )


def _thread_seconds(pod: servers.Server) -> dict[int, float]:
    """Each thread's time on a core. The engine's wall time would hide the sending that interrupts it."""
    tasks = Path(f"/proc/{pod.process.pid}/task").iterdir()
    return {int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}


def _socket_rate(num_bytes: int) -> float:
    data, unread = b"x" * num_bytes, memoryview(bytearray(b"y" * num_bytes))
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        started = time.perf_counter()
        threading.Thread(target=sender.sendall, args=[data]).start()
        while unread:
            unread = unread[receiver.recv_into(unread) :]
        return num_bytes / (time.perf_counter() - started)
