"""A GPU that compiles kernels and runs none. Its tensors are on the meta device, so real shapes cost nothing.

As a program, it loads real shapes for the given architecture, sends them mixed requests, and prints
what it compiled as JSON. It needs a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.kernels import any_packed
from benchmarks.gpu.shapes import FEW_LAYERS, FLASH_NEXT, LLAMA_8B
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.ranks import Ranks
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.device import Device, Gpu
from kvrelay_kernels.fused import join_rows
from kvrelay_kernels.interface import Entries, RouteStore
from kvrelay_kernels.kv_pool import KVShape
from kvrelay_kernels.lane import RowFormat
from kvrelay_kernels.triton.backend import TritonBackend
from kvrelay_kernels.triton.launch import Extent
from kvrelay_kernels.triton.ops import TritonOps
from kvrelay_kernels.triton.staging import Staging
from kvrelay_kernels.weights import (
    AttentionParams,
    Compressor,
    Experts,
    LatentRope,
    Rope,
    Routing,
    StreamMixing,
)
from pod_engine.loading import loader, rank_loader
from pod_engine.loading.hardware import gpu_hardware
from pod_engine.models import ngram_input
from pod_engine.models.weights.shard import own_size
from pod_engine.models.weights.source import WeightSource
from support.batches import make_batch
from support.checkpoints import random_prompt
from support.engine import Driver
from support.grammars import AllowAll
from support.tables import random_rows, write_table

CARD_BYTES = 40 << 30
WINDOW_AND_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# Heads of 64 with sinks, and heads of 256 and 512.
GPT_OSS = WINDOW_AND_FULL | {
    "model_type": "gpt_oss",
    "vocab_size": 128256,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_local_experts": 32,
}
GEMMA4 = WINDOW_AND_FULL | {
    "model_type": "gemma4_text",
    "vocab_size": 128256,
    "final_logit_softcapping": 30.0,
}


class DryGpu(Gpu):
    attach, share, capture, wait, fence = (
        Device.attach,
        Device.share,
        Device.capture,
        Device.wait,
        Device.fence,
    )

    def __init__(self):
        self.name, self.kind, self.torch = "a dry GPU", "dry", torch.device("meta")

    def shared(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def send(self, values):
        return torch.tensor(values).to(self.torch)

    def download(self, gather):
        return lambda: bytes(gather().nbytes)

    def spare_bytes(self, share):
        return int(share * CARD_BYTES)


class AnyWeights(WeightSource):
    def __init__(self, *_):
        pass

    def __contains__(self, name):
        return not name.startswith("lm_head") and not name.endswith(("_blocks", "down_proj.bias"))

    def take(self, name, *shape):
        if name.endswith("_scalar"):
            return torch.ones(shape)
        return torch.empty([*map(own_size, shape)], dtype=torch.bfloat16, device="meta")

    def finish(self):
        return 0


def load(settings, folder):
    def tables(ngrams, *_):
        sizes, width = [3] * ngrams.num_heads, ngrams.width // ngrams.num_heads
        return [
            write_table(folder, kind, random_rows(kind, sum(sizes), width), width, 99, [3, 5, 7], sizes)
            for kind in (RowFormat.FP8, RowFormat.IQ4_NL, RowFormat.BFLOAT16)[: len(ngrams.layers)]
        ]

    flags = PodSettings(return_routed_experts=settings is GPT_OSS)
    checkpoint = Checkpoint("dry", folder, {"max_position_embeddings": 262144} | settings)
    with (
        mock.patch.object(rank_loader, "open_weights", AnyWeights),
        mock.patch.object(ngram_input, "find_tables", tables),
    ):
        own = rank_loader.load_onto(gpu_hardware(DryGpu(), "bfloat16", 0.9), checkpoint, flags, Ranks())
        return loader.lead(own, checkpoint, flags, Ranks())


def exercise(model):
    driver, pool = Driver(model.scheduler, model.runner), model.runner.context.pools[-1]
    params = [
        {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 1},
        {"matcher": AllowAll(model.vocab_size), "logprobs": 16},
        {"prompt_logprobs": 0, "n": 3},
    ]
    for index, length in enumerate([1, 2, 17, 65, 513, 2100, *range(20, 40)]):
        driver.submit(
            str(index), random_prompt(length, index), chunk=1024, max_tokens=1 + index, **params[index % 3]
        )
        driver.step()
    driver.finish()
    for count in (1, 16, 17):
        pool.write(slots := np.arange(count, dtype=np.int32), pool.read(slots))


def compile_packed_weights():
    backend = TritonBackend(DryGpu())

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def packed(name, *shape):
        return any_packed(name, *shape, device="meta")

    def mix(ops, gate_up, down):
        experts = Experts(backend.matrix(gate_up, gated=True), backend.matrix(down), 512)
        ops.experts(empty(8, 2560), ops.route(empty(8, 512), Routing(10, True)), experts)

    # Between them, these formats have every field and every width of a plane.
    decode, chunk = (
        TritonOps(torch.bfloat16, Extent(empty(8, dtype=torch.int32), 0, 0, n, 8)) for n in (0, 1)
    )
    for ops, name in ((decode, "fp8"), (decode, "nvfp4"), (decode, "Q3_K"), (chunk, "Q6_K")):
        ops.linear(empty(8, 4096), backend.matrix(packed(name, 4096, 4096)))
    decode.embed(backend.matrix(packed("int8", 128256, 4096)), empty(8, dtype=torch.int32))
    mix(chunk, packed("MXFP4", 512, 1280, 2560), packed("Q5_K", 512, 2560, 640))
    ordered = replace(packed("w4a16_with_zeros", 512, 640, 2560), order=empty(512, 2560, dtype=torch.int32))
    mix(decode, join_rows([ordered, packed("F16", 512, 640, 2560)]), packed("int4", 512, 2560, 640))
    floats = empty(160, dtype=torch.float32)
    ops.route(empty(8, 160, dtype=torch.float32), Routing(8, True, "sigmoid", floats, floats, 8, 4))


def stack_bytes(cubin):
    """A thread's stack holds the registers that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def compile_int8_kv(cases=((256, None), (512, 1024))):
    """Each case is a head size and a window."""
    backend, host = TritonBackend(DryGpu()), make_batch([(0, 0, 1), (1, 0, 16)])
    batch, extent = Staging(backend.device, host, 0).pack(17, 1)
    ops = TritonOps(torch.bfloat16, extent)
    for dim, window in cases:
        pool = backend.kv_pool(KVShape(1, 2, dim, torch.bfloat16, quantized=True), 64)
        qkv = torch.empty(17, (8 + 2 * 2) * dim, dtype=torch.bfloat16, device="meta")
        queries = ops.rope_store(qkv, Rope(torch.empty(64, 2, dim // 2, device="meta")), pool, 0, batch)
        ops.attention(queries, pool, 0, batch, AttentionParams(window=window))
    pool.write(slots := np.arange(16, dtype=np.int32), pool.read(slots))


def compile_latents():
    """At the sizes of DeepSeek V3's attention and of V4's sparse layers."""
    backend, host = TritonBackend(DryGpu()), make_batch([(0, 0, 1), (1, 0, 16)], page_size=128)
    batch, extent = Staging(backend.device, host, 0).pack(17, 1)
    ops, rows = (
        TritonOps(torch.bfloat16, extent),
        partial(torch.empty, 17, dtype=torch.bfloat16, device="meta"),
    )
    floats = partial(torch.empty, device="meta")

    def entries(dim, ratio=1):
        return Entries(floats(256, dim // ratio, dtype=torch.bfloat16), batch, dim, ratio)

    rope, mixing = LatentRope(floats(256, 2, 32), floats(512)), StreamMixing(4, 1e-6, 20)
    ops.store_entries(rows(576), rope, entries(576))
    ops.latent_attention(rows(128 * 576), entries(576), 512, AttentionParams())
    ops.compress(rows(2048), Compressor(floats(4, 1024), 512), floats(4, 3072), batch)
    selection = ops.select_entries(rows(64 * 128), rows(64), replace(rope, norm=None), entries(128, 4), 512)
    params = AttentionParams(window=128, sinks=floats(64))
    ops.latent_attention(rows(64 * 512), entries(512), 512, params, entries(512, 4), selection)
    streams, logits = floats(17, 4 * 4096), floats(17, 24)
    ops.mix_streams(streams, logits, mixing, ops.read_streams(streams, logits, mixing))
    hashed = Routing(6, True, "sqrtsoftplus", scales=floats(256), table=floats(99, 6, dtype=torch.int32))
    kept = RouteStore(floats(256, 6, dtype=torch.int16), batch)
    ops.route(floats(17, 256), hashed, batch.token_ids, kept)


def main(architecture):
    compiled, run, late = {}, triton.JITFunction.run, []

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        assert all(size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), grid
        binary = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        if binary.hash in compiled:
            return
        compiled[binary.hash] = {
            "grid": grid,
            "stack_bytes": stack_bytes(binary.asm["cubin"]),
            "buffers": re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\w+)", binary.asm["ttgir"]),
            "name": kernel.__name__,
            "constants": {name: str(value) for name, value in constants.items()},
            "shared_bytes": binary.metadata.shared,
            "instructions": [name for name in ("mma.sync", "wgmma.mma_async") if name in binary.asm["ptx"]],
        }

    triton.JITFunction.run = compile_only
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        mock.Mock(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    llama = LLAMA_8B | {"num_hidden_layers": 2}
    hybrid = FLASH_NEXT | FEW_LAYERS | {"num_hidden_layers": 3, "ple_layer_ids": [1, 2, 3]}
    hybrid["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    for settings in (llama, GPT_OSS, GEMMA4, hybrid):
        with tempfile.TemporaryDirectory() as folder:
            model, at_start = load(settings, Path(folder)), set(compiled)
            exercise(model)
        late += [compiled[key] for key in compiled.keys() - at_start]
    compile_packed_weights()
    compile_int8_kv()
    compile_latents()
    json.dump({"kernels": list(compiled.values()), "late": late}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
