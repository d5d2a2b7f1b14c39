"""The native back end: its weights and KV pools, and the calls of its kernels."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.arena import Arena
from kvrelay_kernels.device import Device
from kvrelay_kernels.fused import Mixed, Weight
from kvrelay_kernels.host_backend import Compiled, HostBackend
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.kv_pool import HostPool, KVPool, KVShape
from kvrelay_kernels.native import _core
from kvrelay_kernels.native._core import STRIP
from kvrelay_kernels.native.panels import make_part
from kvrelay_kernels.native.recorder import Recording
from kvrelay_kernels.weights import Matrix


class NativePool(HostPool):
    """Storage is [layers, heads, tiles, one tile]."""

    def pages(self, page_size: int) -> list[Tensor] | None:
        if page_size % STRIP:
            return None
        num_pages = self.entries.shape[1] // page_size
        return [each.view(*each.shape[:2], num_pages, -1) for each in self.head_buffers]

    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        rows = torch.empty(len(slots), *self.shape.dims, dtype=self.storage.dtype)
        _core.read_slots(self.storage, self.shape.head_dim, slots, rows)
        return rows

    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        _core.write_slots(self.storage, self.shape.head_dim, slots, rows)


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
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        interleaves = gated and not isinstance(weight, Mixed)
        return Matrix.of(weight, bias, gated, partial(make_part, self._arena, interleaves, exact))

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
