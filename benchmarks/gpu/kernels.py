"""Times attention and packed weights at the dense model's shapes, against a plain copy and against torch."""

import contextlib
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.shapes import Sizes
from kvrelay_kernels.device import Device, Gpu
from kvrelay_kernels.interface import Batch
from kvrelay_kernels.packed import SCALE_SPANS, Packed, Packing
from kvrelay_kernels.triton.attention import Tile, attention
from kvrelay_kernels.triton.backend import TritonBackend
from kvrelay_kernels.triton.launch import Extent
from kvrelay_kernels.triton.ops import TritonOps
from kvrelay_kernels.weights import AttentionParams

_PAGE = 16


class KernelTimer:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._device = Gpu(0) if sizes.device == "cuda" else Device()
        self._heads, self._kv_heads = sizes.dense["num_attention_heads"], sizes.dense["num_key_value_heads"]
        self._dim = sizes.dense["hidden_size"] // self._heads
        self._prefill_flops: int = 2 * sizes.long_prompt**2 * self._heads * self._dim
        self.name = self._device.name

    def copy_bandwidth(self) -> float:
        """Bytes read and written, a second."""
        source = self._device.zeros((self._sizes.copy_bytes,), torch.uint8)
        return 2 * len(source) / self._seconds(lambda: torch.clone(source))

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

    def sdpa_rate(self) -> float:
        """That of torch's fastest back end, on contiguous heads."""
        length = self._sizes.long_prompt
        q, k, v = (
            self._random(1, count, length, self._dim) for count in (self._heads, *[self._kv_heads] * 2)
        )
        theirs = []
        for name in ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"):
            # One that can't run these shapes here warns and raises.
            with sdpa_kernel(getattr(SDPBackend, name)), warnings.catch_warnings(action="ignore"):  # noqa: SIM117
                with contextlib.suppress(RuntimeError):
                    theirs.append(
                        self._seconds(
                            lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
                        )
                    )
        return self._prefill_flops / min(theirs)

    def packed_speed_up(self, packing: Packing, num_rows: int) -> float:
        """Of an MLP's first product, over the same with plain weights. Both are larger than a GPU's cache."""
        outputs, inputs = 2 * self._sizes.dense["intermediate_size"], self._sizes.dense["hidden_size"]
        is_fp8, num_spans = packing == "fp8", -(-inputs // SCALE_SPANS[packing])
        codes = torch.randint(127, (outputs, inputs if is_fp8 else inputs // 2), dtype=torch.uint8)
        scales = torch.ones(outputs, num_spans, dtype=torch.float32 if is_fp8 else torch.uint8)
        backend, x = TritonBackend(self._device), self._random(num_rows, inputs)
        packed = backend.packed_matrix(Packed(packing, inputs, codes, scales, torch.ones(outputs, 1)))
        plain, rows = backend.matrix(self._random(outputs, inputs)), x.new_zeros(num_rows, dtype=torch.int32)
        ops = TritonOps(x.dtype, Extent(rows, 1, 1) if num_rows == 1 else Extent(rows, 0, 0, 1, num_rows))
        return self._seconds(lambda: ops.linear(x, plain)) / self._seconds(lambda: ops.linear(x, packed))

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
        on_device = {name: part.to(self._device.torch, torch.int32) for name, part in parts.items()}
        layer = self._random(self._kv_heads, count * width * _PAGE, 2, self._dim)
        return layer, Batch(**on_device, page_size=_PAGE, num_groups=1)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, self._sizes.dtype), device=self._device.torch)
