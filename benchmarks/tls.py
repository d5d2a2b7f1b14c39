"""What mutual TLS costs a transfer over gRPC, with each pod on a core of its own."""

import argparse
import contextlib
import os
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import trustme

from benchmarks import engine, servers
from benchmarks.race import print_table
from kvrelay import Client, Sampling
from kvrelay_core import machine
from kvrelay_core.tls import POD_NAME

_PROMPT_TOKENS = 1025
# The prefill pod keeps two prompts and the decode pod one, so prompts that take turns are only transferred.
_POOL_TOKENS = {"prefill": 2112, "decode": 1056}
_TRANSFERS_PER_ROUND = 10
_RECEIVED = [f"kvrelay_pod_transfer_{name}_total" for name in ("received_bytes", "receive_seconds")]


@dataclass(frozen=True)
class _Deployment:
    router: servers.Server
    pods: list[servers.Server]

    def transfer(self, prompt: list[int]) -> list[float]:
        """Its bytes, its seconds, and each pod's CPU seconds."""
        before = self._counters()
        with Client(self.router.address) as client:
            trace = client.generate(prompt, Sampling(max_tokens=1)).trace
        assert trace.transferred_tokens > 0.95 * _PROMPT_TOKENS
        return [new - old for old, new in zip(before, self._counters(), strict=True)]

    def _counters(self) -> list[float]:
        cpu_seconds = (sum(pod.process.cpu_times()[:2]) for pod in self.pods)
        return [*map(self.router.metric, _RECEIVED), *cpu_seconds]


def run(args: argparse.Namespace) -> None:
    prompts = [list(engine.random_prompt(_PROMPT_TOKENS, 1000)) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        flags = mutual_tls_flags(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        deployments = [_deploy(stack, args.model, each) for each in ([], flags)]
        turns = [
            [each.transfer(prompts[turn % 2]) for each in deployments]
            for turn in range(2 + _TRANSFERS_PER_ROUND * args.rounds)
        ][2:]
    rows = []
    for name, transfers in zip(("Plain", "Mutual TLS"), zip(*turns, strict=True), strict=True):
        sizes, seconds, *of_pods = zip(*transfers, strict=True)
        low, median, high = statistics.quantiles((1000 * each for each in seconds), n=4)
        size, cpu_ms = statistics.median(sizes), [1000 * statistics.mean(each) for each in of_pods]
        rows.append([name, size / 1e6, median, f"{low:.0f} to {high:.0f}", size / median / 1e6, *cpu_ms])
    print_table(["gRPC", "MB", "ms", "Middle half", "GB/s", "Prefill pod's CPU ms", "Decode pod's"], rows)


def mutual_tls_flags(folder: Path) -> list[str]:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    authority.issue_cert(POD_NAME).private_key_and_cert_chain_pem.write_to_path(both := folder / "pod.pem")
    return [f"--pod-tls-cert={both}", f"--pod-tls-key={both}", f"--pod-tls-ca={ca}"]


def _deploy(stack: contextlib.ExitStack, model: str, tls_flags: list[str]) -> _Deployment:
    cores, pods = machine.allowed_cores(), {}
    for role, core in (("prefill", cores[0]), ("decode", cores[-1])):
        flags = ["--threads=1", "--transfer=grpc", f"--kv-cache-tokens={_POOL_TOKENS[role]}", *tls_flags]
        pods[role] = stack.enter_context(servers.kvrelay(role, model, *flags))
        for thread in pods[role].process.threads():
            os.sched_setaffinity(thread.id, [core])
    flags = [
        *(f"--{role}={pod.address}" for role, pod in pods.items()),
        "--local-prefill-tokens=0",
        *tls_flags,
    ]
    return _Deployment(stack.enter_context(servers.kvrelay("router", model, *flags)), list(pods.values()))
