"""The Triton back end's weights, KV pool and sampling."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.lane import Lane, LaneTap
from kvrelay_kernels.triton import rowwise, sampling
from kvrelay_kernels.triton.activation import apply_activation
from kvrelay_kernels.triton.lane_port import LanePort
from kvrelay_kernels.triton.launch import INTERPRETED, Extent
from kvrelay_kernels.triton.linear import make_part, products
from kvrelay_kernels.triton.ops import TritonOps
from kvrelay_kernels.triton.pool import TritonPool
from kvrelay_kernels.weights import Matrix


class TritonBackend:
    """Sampling reads its few settings from pinned host memory and writes its results there, with no copy."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.description = "Triton kernels in its interpreter" if INTERPRETED else f"Triton on {device.name}"
        self._in_use: list[Tensor] = []  # by kernels that may not have run yet
        self._port: LanePort | None = None

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """No product rounds its inputs here, so `exact` changes nothing."""
        return Matrix.of(weight, bias, gated, partial(make_part, self.device.torch))

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool:
        return TritonPool(self.device, shape, num_slots)

    def attach_lane(self, lane: Lane | LaneTap) -> None:
        self._port = LanePort(self.device, lane)

    def ops(self, dtype: torch.dtype, extent: Extent) -> TritonOps:
        return TritonOps(dtype, extent, self._port)

    def begin_forward(self) -> None:
        if self._port:
            self._port.expect()

    def end_forward(self) -> None:
        """Wait for all that was launched. Raises LaneError if the lane failed the whole step."""
        self.wait()
        if self._port:
            self._port.finish()

    def logits(self, hidden: Tensor, head: Matrix) -> Tensor:
        return apply_activation(products(hidden, head, hidden.dtype, 16).float(), head)

    def pick_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        out = x.new_empty(len(rows), x.shape[1], device=self.device.torch)  # `x` may be in pinned memory
        return rowwise.pick_rows(x, self._share(np.array(rows, np.int32)), out)

    def edit(self, logits: Tensor, cells: NDArray[np.int64], changes: NDArray[np.float32]) -> None:
        distinct, first = np.unique(cells, return_index=True)
        sampling.edit(logits, self._share(distinct), *map(self._share, changes[:, first]))

    def forbid(self, logits: Tensor, allowed: dict[int, NDArray[np.bool_]]) -> None:
        bits = np.stack([np.packbits(mask, bitorder="little") for mask in allowed.values()])
        sampling.forbid(logits, self._share(np.array(list(allowed), np.int32)), self._share(bits))

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
        token_ids = self._result((len(logits),), torch.int32)
        sampling.sample(logits, self._share(settings), token_ids)
        return token_ids

    def score(self, logits: Tensor, token_ids: Tensor | list[int], num_top: int) -> tuple[Tensor, Tensor]:
        if isinstance(token_ids, list):
            token_ids = self._share(np.array(token_ids, np.int32))
        ids, logprobs = (
            self._result((len(logits), 1 + num_top), kind) for kind in (torch.int32, torch.float32)
        )
        sampling.score(logits, token_ids, ids, logprobs)
        return ids, logprobs

    def wait(self) -> None:
        self.device.wait()
        self._in_use.clear()

    def _result(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._in_use.append(self.device.shared(shape, dtype))
        return self._in_use[-1]

    def _share(self, values: NDArray[Any]) -> Tensor:
        given = torch.from_numpy(values)
        shared = self._result(values.shape, given.dtype)
        shared.numpy()[...] = values
        return shared
