"""How soon a server is ready, and how its time and memory grow with the work."""

import argparse
import re
import secrets
import statistics
from pathlib import Path

import uvloop

from benchmarks import servers
from benchmarks.race import print_table
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.targets import over_http
from kvrelay.bench.workloads import Driver, Workload
from kvrelay_core.checkpoint import open_checkpoint
from pod_engine.loading.outline import outline

_MB = 1e6
_COLOCATED = "--prefill-pods=0"
_CASES = [
    (Workload("prompt", 1, 2000, 1), [_COLOCATED]),
    (Workload("prompt", 1, 8000, 1), [_COLOCATED]),
    (Workload("batch", 16, 64, 32), [_COLOCATED]),
    (Workload("batch", 160, 64, 32), [_COLOCATED]),
    (Workload("prompt", 1, 2000, 1), ["--quantize=int8"]),
]


def run(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    weight_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
    token_bytes = sum(
        4 * layers * kv.num_heads * kv.head_dim for kv, layers in outline(checkpoint).cache.paged.items()
    )
    for flags in ([], ["--quantize=int8"]):
        seconds = []
        for _ in range(args.rounds):
            with servers.kvrelay("serve", args.model, *flags) as server:
                seconds.append(server.start_seconds)
        print("kvrelay serve", *flags, f"is ready in {statistics.median(seconds):.1f} s")

    async def seconds_for(url: str, workload: Workload) -> float:
        async with over_http(url) as target:
            await (driver := Driver(target, Prompts(args.model, secrets.randbits(63)))).warm_up()
            result = await driver.run(workload)
        assert not result.failed, result.first_error
        return result.seconds

    rows: list[list[object]] = []
    for workload, flags in _CASES:
        with servers.kvrelay("serve", args.model, *flags) as server:
            elapsed = uvloop.run(seconds_for(server.url, workload))
            peak = max(peak_bytes(pod.pid) for pod in server.process.children())
            kv_bytes = (
                token_bytes
                * server.metric("kvrelay_pod_prompt_tokens_total")
                / len(server.process.children())
            )
        kv_bytes += token_bytes * workload.requests * workload.output_tokens
        rest = peak - kv_bytes - weight_bytes * (68 / 128 if "--quantize=int8" in flags else 1)
        title = f"{workload.requests} x {workload.prompt_tokens} in, {workload.output_tokens} out"
        rows.append([title, *flags, elapsed, peak / _MB, kv_bytes / _MB, rest / _MB])
    print_table(
        ["Work", "Flag", "Seconds", "Largest pod's peak, MB", "Its tokens' KV", "Besides KV and weights"],
        rows,
    )


def peak_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(kib)
