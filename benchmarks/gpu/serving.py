"""Serves a model from two pods, with graphs on and off, and compares it with transformers."""

import asyncio
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import servers
from benchmarks.gpu.accuracy import record_accuracy
from benchmarks.gpu.bandwidth import copy_bandwidth
from benchmarks.gpu.logprobs import Scored
from benchmarks.gpu.models import generation_rate, load_model, make_model
from benchmarks.gpu.pods import Pods
from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import Sizes


@dataclass
class _Served:
    """What the pods gave. A part that failed is missing."""

    groups: dict[str, list[Scored]] = field(default_factory=dict)
    step_s: float | None = None  # of one stream
    tokens_per_s: dict[int, float] = field(default_factory=dict)  # of many, by the prompts' length


def check_hybrid(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    make_model(sizes.hybrid, sizes, scratch)
    served = _serve(record, sizes.hybrid, sizes, scratch)
    record_accuracy(record, load_model(scratch, sizes), served.groups, has_state=True)


def check_dense(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    bandwidth, step_bytes = copy_bandwidth(sizes), make_model(sizes.dense, sizes, scratch)
    served = _serve(record, sizes.dense, sizes, scratch)
    if step_s := served.step_s:
        item = "One stream's step against the bandwidth limit"
        record.speed(item, f"{1000 * step_s:.2f} ms", step_bytes / bandwidth / step_s, 0.75)
    record_accuracy(
        record, model := load_model(scratch, sizes), served.groups
    )  # first, in case time runs out
    model.to(getattr(torch, sizes.dtype))
    for length, ours in served.tokens_per_s.items():
        with record.attempt(item := f"{sizes.streams} streams with prompts of {length} against transformers"):
            theirs = generation_rate(model, sizes, length)
            record.speed(item, f"{ours:.0f} tokens/s against {theirs:.0f}", ours / theirs, 3)


def _serve(record: Recorder, settings: dict[str, Any], sizes: Sizes, folder: Path) -> _Served:
    pods, served = Pods(folder, sizes, record.log_path, settings["vocab_size"]), _Served()
    with pods.start("prefill") as prefill:
        record.add("A prefill pod's start, which compiles the kernels", f"{prefill.start_seconds:.0f} s")
        for graphs in ("on", "off"):
            with (
                record.attempt(f"Serving with graphs {graphs}"),
                pods.start("decode", f"--cuda-graphs={graphs}") as decode,
                pods.route(prefill, decode) as address,
            ):
                record.add(f"A decode pod's start, with graphs {graphs}", f"{decode.start_seconds:.0f} s")
                for name, group in asyncio.run(pods.sample(address)).items():
                    served.groups[f"{name}, with graphs {graphs}"] = group
                _save_samples(record, served)
                if graphs == "on":
                    _time_requests(record, pods, address, served)
                _require_whole_transfers(decode)
    return served


def _save_samples(record: Recorder, served: _Served) -> None:
    """So that they can be judged by hand if the stage is killed before it has judged them."""
    samples = {name: [asdict(each) for each in group] for name, group in served.groups.items()}
    record.log_path.with_suffix(".json").write_text(json.dumps({"version": 1, "samples": samples}))


def _time_requests(record: Recorder, pods: Pods, address: str, served: _Served) -> None:
    sizes = pods.sizes
    with record.attempt(item := f"A prompt of {sizes.long_prompt}, with its transfer over gRPC"):
        ((first_token_s,),) = asyncio.run(pods.arrivals(address, 1, sizes.long_prompt, 1))
        record.add(item, f"{sizes.long_prompt / first_token_s:.0f} tokens/s")
    with record.attempt(item := "One stream's step"):
        (times,) = asyncio.run(pods.arrivals(address, 1, sizes.prompts[1], sizes.answer))
        served.step_s = (times[-1] - times[0]) / (len(times) - 1)
        record.add(item, f"{1000 * served.step_s:.2f} ms")
    for length in sizes.prompts:
        with record.attempt(item := f"{sizes.streams} streams with prompts of {length}"):
            streams = asyncio.run(pods.arrivals(address, sizes.streams, length, sizes.answer))
            served.tokens_per_s[length] = sum(map(len, streams)) / max(map(max, streams))
            record.add(item, f"{served.tokens_per_s[length]:.0f} tokens/s")


def _require_whole_transfers(decode: servers.Server) -> None:
    if count := decode.metric("kvrelay_pod_transfer_failures_total"):
        raise RuntimeError(f"{count:.0f} transfers failed, and the decode pod computed those prompts")
