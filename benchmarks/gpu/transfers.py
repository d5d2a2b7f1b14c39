"""Serves over NIXL, times a transfer, and says which of UCX's transports carried it."""

import asyncio
import importlib.util
import os
import re
from pathlib import Path

import torch

from benchmarks import servers
from benchmarks.gpu.pods import Pods
from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import Sizes
from kvrelay import Client, Sampling

_RECEIVED = ("kvrelay_pod_transfer_received_bytes_total", "kvrelay_pod_transfer_receive_seconds_total")


def why_no_nixl() -> str | None:
    package = f"nixl_cu{(torch.version.cuda or '12').partition('.')[0]}"
    return None if importlib.util.find_spec(package) else f"{package} is not installed"


def check_nixl(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    if why := why_no_nixl():
        record.add("NIXL", why, verdict="not run")
        return
    from benchmarks.gpu.accuracy import record_accuracy
    from benchmarks.gpu.models import load_model, make_model  # transformers takes seconds to import

    make_model(sizes.wide_pages, sizes, scratch)
    os.environ["UCX_PROTO_INFO"] = "y"  # UCX then prints what it chooses for each kind of operation
    pods = Pods(scratch, sizes, record.log_path, sizes.wide_pages["vocab_size"], ("--transfer=nixl",))
    # Just enough for what `sample` sends at once, so that a few more prompts evict an earlier one.
    room = sum(
        length + sizes.scored_answer + sizes.page_size for length in (sizes.long_prompt, *sizes.prompts)
    )
    with (
        pods.start("prefill") as prefill,
        pods.start("decode", f"--kv-cache-tokens={room}") as decode,
        pods.route(prefill, decode) as address,
    ):
        groups = {}
        with record.attempt("Serving over NIXL"):
            groups = asyncio.run(pods.sample(address))
        with record.attempt(item := "A transfer of pages that the prefill pod has cached"):
            num_bytes, seconds = _time_transfer(pods, address, decode, room)
            record.add(item, f"{num_bytes / 1e6:.3g} MB at {num_bytes / seconds / 1e9:.3g} GB/s")
    with record.attempt(item := "The transport that NIXL took"):
        taken = transports_in(record.log_path.read_text(errors="replace"))
        record.add(item, taken, "not TCP", "missed" if "tcp/" in taken else "met")
    record_accuracy(record, load_model(scratch, sizes), groups)


def transports_in(log: str) -> str:
    """From UCX's tables, whose rows end in a transport and its device, such as cuda_ipc/cuda."""
    for operation, words in (("put", "writes"), ("get", "reads")):  # pods write only once a read is refused
        # UCX prints plain tables for every new peer, and one marked (multi) when NIXL first moves data.
        tables = re.findall(rf"ucp_{operation}\*\(multi\).*\n((?:.*(?:-\+|\|)\n)+?.*\.\.inf.*)", log)
        if names := sorted({name for table in tables for name in re.findall(r" ([a-z_]\w*/[\w:]+)", table)}):
            return f"{words} over {' and '.join(names)}"
    raise RuntimeError("UCX has named no transport for a read or a write")


def _time_transfer(pods: Pods, address: str, decode: servers.Server, room: int) -> tuple[float, float]:
    """Bytes and seconds. The first prompt is sent again when only the prefill pod still has it."""
    cached = (pods.sizes.long_prompt - 1) // pods.sizes.page_size * pods.sizes.page_size  # of each prompt
    first, *others = (pods.prompt(pods.sizes.long_prompt) for _ in range(2 + room // cached))
    with Client(address) as client:
        for prompt in (first, *others, first):
            before = [decode.metric(name) for name in _RECEIVED]
            pods.require_placement(prompt, answer := client.generate(prompt, Sampling(max_tokens=1)))
    if answer.usage.cached_tokens < cached:
        raise RuntimeError(f"the prefill pod had only {answer.usage.cached_tokens} tokens cached")
    num_bytes, seconds = (decode.metric(name) - old for name, old in zip(_RECEIVED, before, strict=True))
    return num_bytes, seconds
