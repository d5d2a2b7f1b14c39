"""Times attention and packed weights at the dense model's shapes, against a plain copy and against torch."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.errors import OutOfResources  # type: ignore[import-untyped]

from benchmarks.gpu.bandwidth import copy_bandwidth
from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import Sizes
from kvrelay_kernels.device import Device, Gpu
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.interface import Batch
from kvrelay_kernels.packed import Packed
from kvrelay_kernels.triton.attention import Tile, attention
from kvrelay_kernels.triton.backend import TritonBackend
from kvrelay_kernels.triton.launch import Extent
from kvrelay_kernels.triton.ops import TritonOps
from kvrelay_kernels.weights import AttentionParams, Matrix

_PAGE = 16
# Not MATH, which is so slow that any kernel would meet the target against it.
_FUSED_SDPA = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")
_COMMON_FORMATS = ("fp8", "nvfp4", "Q4_K", "w4a16_with_zeros")


def time_kernels(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    timer = KernelTimer(sizes)
    with record.attempt(item := "Decode attention against a copy"):
        bandwidth = copy_bandwidth(sizes)
        record.add("A copy", f"{bandwidth / 1e9:.0f} GB/s")
        decode = timer.decode_bandwidth()
        record.speed(item, f"{decode / 1e9:.0f} GB/s", decode / bandwidth, 0.8)
    _time_prefill(record, timer)
    hidden, wide = sizes.dense["hidden_size"], sizes.dense["intermediate_size"]
    shapes = [(hidden, hidden), (hidden, wide), (2 * wide, hidden)]
    # Each pair is two kernels to compile, so only the most common formats get every shape.
    for name, (outputs, inputs) in [
        *itertools.product(FORMATS, shapes[:1]),
        *itertools.product(_COMMON_FORMATS, shapes[1:]),
    ]:
        with record.attempt(item := f"{name} against {sizes.dtype}, {inputs} in and {outputs} out"):
            row, prompt = (timer.packed_speed_up(name, outputs, inputs, n) for n in (1, sizes.long_prompt))
            record.add(item, f"{row:.2f}x on one row, {prompt:.2f}x on a prompt")


def sweep_tiles(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    timer = KernelTimer(sizes)
    for keys, warps, stages in itertools.product((32, 64, 128), (4, 8), (2, 3, 5)):
        for rows in (0, 64, 128):  # a decode tile has no rows to choose
            tile = Tile(rows, keys, warps, stages)
            with record.attempt(item := f"{'Prefill' if rows else 'Decode'} attention with {tile}"):
                try:
                    rate = timer.prefill_rate(tile) / 1e12 if rows else timer.decode_bandwidth(tile) / 1e9
                    record.add(item, f"{rate:.0f} {'TFLOP/s' if rows else 'GB/s'}")
                except OutOfResources:
                    record.add(item, "it doesn't fit a multiprocessor", verdict="not run")


def _time_prefill(record: Recorder, timer: "KernelTimer") -> None:
    theirs = {}
    for backend in _FUSED_SDPA:
        with record.attempt(item := f"SDPA's {backend}"):
            if rate := timer.sdpa_rate(backend):
                theirs[backend] = rate
                record.add(item, f"{rate / 1e12:.0f} TFLOP/s")
            else:
                record.add(item, "torch refuses it for these shapes", verdict="not run")
    with record.attempt(item := "Prefill attention against SDPA"):
        ours = timer.prefill_rate()
        figure = f"{ours / 1e12:.0f} TFLOP/s"
        if fastest := max(theirs, key=theirs.__getitem__, default=None):
            record.speed(f"{item}'s {fastest}", figure, ours / theirs[fastest], 0.8)
        else:
            record.add(item, f"{figure}, and no fused back end ran", "0.8x", "not run")


def any_packed(name: str, *shape: int, device: torch.device) -> Packed:
    """Random codes, none of which is a NaN, with scales of 1."""
    format, (*rows, inputs) = FORMATS[name], shape
    width = -(-inputs // format.block) * format.block

    def ones(size: int, dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else torch.ones(*rows, width // size, dtype=dtype, device=device)

    return Packed(
        format,
        inputs,
        torch.randint(120, (*rows, width * format.bits // 8), dtype=torch.uint8, device=device),
        torch.ones(*rows, width // format.block, dtype=format.scale_dtype, device=device),
        ones(format.block, format.scale_dtype if format.has_mins else None),
        ones(format.span, format.sub_scale_dtype),
        ones(format.span, torch.uint8 if format.has_sub_mins else None),
    )


class KernelTimer:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._device = Gpu(0) if sizes.device == "cuda" else Device()
        self._heads, self._kv_heads = sizes.dense["num_attention_heads"], sizes.dense["num_key_value_heads"]
        self._dim = sizes.dense["hidden_size"] // self._heads
        self._prefill_flops: int = 2 * sizes.long_prompt**2 * self._heads * self._dim

    def decode_bandwidth(self, tile: Tile | None = None) -> float:
        """Bytes of keys and values a second, with a long context for each stream."""
        count, length = self._sizes.streams, self._sizes.long_prompt
        layer, batch = self._pages(count, length, num_new=1)
        queries, extent = (
            self._random(count, self._heads * self._dim),
            Extent(batch.query_starts[:-1], count, count),
        )
        size: int = count * length * 2 * self._kv_heads * self._dim * layer.itemsize
        return size / self._seconds(
            lambda: attention(queries, layer, batch, extent, AttentionParams(), None, tile)
        )

    def prefill_rate(self, tile: Tile | None = None) -> float:
        """FLOP/s of one causal prompt, on scattered pages."""
        length = self._sizes.long_prompt
        layer, batch = self._pages(1, length, num_new=length)
        queries, extent = (
            self._random(length, self._heads * self._dim),
            Extent(0 * batch.positions, 0, 0, 1, length),
        )
        return self._prefill_flops / self._seconds(
            lambda: attention(queries, layer, batch, extent, AttentionParams(), None, tile)
        )

    def sdpa_rate(self, backend: str) -> float | None:
        """FLOP/s on contiguous heads, or None if that back end doesn't take these shapes on this device."""
        length = self._sizes.long_prompt
        q, k, v = (
            self._random(1, count, length, self._dim) for count in (self._heads, *[self._kv_heads] * 2)
        )
        attend = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            try:
                attend()
            except RuntimeError as error:  # torch has warned why, in the log
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    return None
                raise
            return self._prefill_flops / self._seconds(attend)

    def packed_speed_up(self, name: str, outputs: int, inputs: int, num_rows: int) -> float:
        """Over plain weights. Copies of the matrix take turns, or the card's cache would hold it."""
        weight = any_packed(name, outputs, inputs, device=self._device.torch)
        backend, x = TritonBackend(self._device), self._random(num_rows, inputs)
        rows = x.new_zeros(num_rows, dtype=torch.int32)
        ops = TritonOps(x.dtype, Extent(rows, 1, 1) if num_rows == 1 else Extent(rows, 0, 0, 1, num_rows))
        copies = range(1 + self._sizes.cache_bytes // weight.codes.nbytes)

        def seconds(matrices: list[Matrix]) -> float:
            return self._seconds(lambda: [ops.linear(x, matrix) for matrix in matrices][-1])

        plain = seconds([backend.matrix(self._random(outputs, inputs)) for _ in copies])
        return plain / seconds(
            [backend.matrix(weight.with_fields(lambda _, own: own.clone())) for _ in copies]
        )

    def _seconds(self, launch: Callable[[], Tensor]) -> float:
        """In a graph, as in a pod, so that Python's time to launch doesn't count."""
        launch()
        self._device.wait()
        replay = self._device.capture(launch)
        replay()
        self._device.wait()
        started = time.perf_counter()
        for _ in range(self._sizes.repeats):
            replay()
        self._device.wait()
        return (time.perf_counter() - started) / self._sizes.repeats

    def _pages(self, count: int, length: int, num_new: int) -> tuple[Tensor, Batch]:
        width = -(-length // _PAGE)
        parts = {
            "sizes": torch.tensor([count, width]),
            "positions": torch.arange(length - num_new, length).repeat(count),
            "query_starts": num_new * torch.arange(count + 1),
            "block_table": torch.randperm(count * width),
        }
        unused = ("token_ids", "slots", "state_sources", "state_targets", "ngram_context")
        parts |= dict.fromkeys(unused, torch.zeros(0))
        on_device: dict[str, Any] = {
            name: part.to(self._device.torch, torch.int32) for name, part in parts.items()
        }
        layer = self._random(self._kv_heads, count * width * _PAGE, 2, self._dim)
        return layer, Batch(**on_device, page_size=_PAGE, num_groups=1)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, self._sizes.dtype), device=self._device.torch)
