"""Packs weights and KV pools into the layouts of csrc/kernels/layout.h, and calls the kernels."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvrelay_kernels import int8
from kvrelay_kernels.arena import Arena
from kvrelay_kernels.device import Device
from kvrelay_kernels.host_backend import Compiled, HostBackend
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.kv_pool import HostPool, KVPool, KVShape
from kvrelay_kernels.native import _core
from kvrelay_kernels.native._core import GROUP_STEPS, PANEL, STRIP
from kvrelay_kernels.native.recorder import Recording
from kvrelay_kernels.packed import SCALE_SPANS, Packed
from kvrelay_kernels.weights import Matrix

_SLAB_VALUES = 1 << 18


class NativePool(HostPool):
    """Storage is [layers, heads, tiles, one tile]."""

    def pages(self, page_size: int) -> list[Tensor] | None:
        if page_size % STRIP:
            return None
        return [self.storage.view(*self.storage.shape[:2], self.index_keys.shape[1] // page_size, -1)]

    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        rows = torch.empty(len(slots), *self.shape.dims, dtype=self.storage.dtype)
        _core.read_slots(self.storage, slots, rows)
        return rows

    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        _core.write_slots(self.storage, slots, rows)


class NativeBackend(HostBackend):
    def __init__(
        self,
        num_threads: int,
        isa: str | None = None,
        *,
        device: Device | None = None,
        arena: Arena | None = None,
        ledger: _core.CoreLedger | None = None,
    ) -> None:
        """Without the last three, its pools, its weights and its cores are its own."""
        isa = isa or _core.supported_isas()[0]
        self.description = f"native {isa} kernels"
        self.device = device or Device()
        self._runtime = _core.Runtime(isa, num_threads, ledger)
        self._arena = arena or Arena()

    def matrix(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, quantized: bool = False
    ) -> Matrix:
        rows, inputs = weight.shape[-2:]
        pack, stack = _int8_words if quantized else _words, weight.reshape(-1, rows, inputs)
        shape = (len(stack) * _num_strips(rows), *pack(weight.new_zeros(STRIP, inputs)).shape[1:])
        slab_rows = STRIP * max(1, _SLAB_VALUES // (STRIP * inputs))  # its temporaries stay in the cache
        slabs = (slab for one in stack for slab in torch.split(_in_panel_order(one, gated), slab_rows))
        strips = self._arena.store(shape, map(pack, slabs)).view(torch.int8 if quantized else weight.dtype)
        return Matrix(strips, _bias(bias, gated), inputs, rows // 2 if gated else rows, gated)

    def packed_matrix(self, weight: Packed, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        stack, (rows, inputs) = weight if len(weight.shape) == 3 else weight[None], weight.shape[-2:]
        shape = (len(stack) * _num_strips(rows), *_packed_words(stack[0][:1], gated=False).shape[1:])
        words = self._arena.store(shape, (_packed_words(stack[index], gated) for index in range(len(stack))))
        return Matrix(words, _bias(bias, gated), inputs, rows // 2 if gated else rows, gated, weight.packing)

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool:
        tile_size = 2 * STRIP * (shape.dims[3] + -shape.head_dim % STRIP)
        dims = (shape.num_layers, shape.num_heads, math.ceil(num_slots / STRIP), tile_size)
        return NativePool(shape, dims, num_slots, self.device)

    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Compiled:
        return Recording(self._runtime, forward, max_rows)

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
        token_ids = np.empty(len(settings), np.int32)
        self._runtime.sample(logits.numpy(), settings, token_ids)
        return torch.from_numpy(token_ids)

    def score(self, logits: Tensor, token_ids: Tensor | list[int], num_top: int) -> tuple[Tensor, Tensor]:
        ids = np.empty((len(token_ids), 1 + num_top), np.int32)
        ids[:, 0] = np.asarray(token_ids).clip(0)
        logprobs = np.empty(ids.shape, np.float32)
        self._runtime.score(logits.numpy(), ids, logprobs)
        return torch.from_numpy(ids), torch.from_numpy(logprobs)


def _num_strips(rows: int) -> int:
    return math.ceil(rows / PANEL) * PANEL // STRIP


def _words(weight: Tensor) -> Tensor:
    """[strips, lines, 16] 32-bit words. A word is one column's share of a line, for either dtype."""
    return _in_strips(_pad(weight, 1, STRIP).contiguous().view(torch.int32)).transpose(1, 2)


def _int8_words(weight: Tensor) -> Tensor:
    values, scales = map(_in_strips, int8.quantize(weight))
    # [strips, groups, a group's pairs of steps * 16]
    pairs = values.view(torch.int16).permute(0, 2, 3, 1).flatten(2).contiguous()
    groups = torch.cat([pairs.view(torch.int32), scales[..., 0].transpose(1, 2).view(torch.int32)], dim=2)
    return groups.view(len(groups), -1, STRIP)


def _packed_words(weight: Packed, gated: bool) -> Tensor:
    num_groups = math.ceil(weight.inputs / GROUP_STEPS)

    def by_group(columns: Tensor, group_size: int) -> Tensor:
        return _pad(columns, 1, group_size).contiguous().view(torch.int32).view(len(columns), num_groups, -1)

    is_fp8 = weight.packing == "fp8"
    codes = by_group(weight.codes, GROUP_STEPS if is_fp8 else GROUP_STEPS // 2)
    scales = (
        weight.scales if is_fp8 else weight.scales.repeat_interleave(SCALE_SPANS[weight.packing] // 16, 1)
    )
    groups = torch.cat([by_group(scales, 1 if is_fp8 else 4), codes], dim=2)
    columns = torch.cat([weight.row_scales.view(torch.int32), groups.flatten(1)], dim=1)
    return _in_strips(_in_panel_order(columns, gated)).transpose(1, 2)


def _bias(bias: Tensor | None, gated: bool) -> Tensor | None:
    if bias is None:
        return None
    return _in_panel_order(bias.reshape(-1, bias.shape[-1]).T, gated).T.flatten().to(torch.float32, copy=True)


def _in_strips(columns: Tensor) -> Tensor:
    return torch.unflatten(columns, 0, (-1, STRIP))


def _in_panel_order(weight: Tensor, gated: bool) -> Tensor:
    if not gated:
        return _pad(weight, 0, PANEL)
    halves = [_pad(half, 0, PANEL // 2).reshape(-1, PANEL // 2, weight.shape[1]) for half in weight.chunk(2)]
    return torch.cat(halves, dim=1).flatten(0, 1)


def _pad(matrix: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -matrix.shape[dim] % multiple
    return functional.pad(matrix, (0, missing) if dim else (0, 0, 0, missing)) if missing else matrix
