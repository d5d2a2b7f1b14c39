"""What the two back ends that compute in the CPU's memory have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Backend, Ops
from kvrelay_kernels.lane import Lane, LaneTap


class Compiled(Protocol):
    def __call__(self, num_rows: int, *, stores_only: bool = False) -> Tensor:
        """Run a forward on the first so many rows of the buffers that it reads.

        The result is valid until the next call. With `stores_only` it is not valid at all, and the back end
        may stop after its last write to a pool.
        """


class HostBackend(Backend, ABC):
    device = Device()

    @abstractmethod
    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Compiled: ...

    def attach_lane(self, lane: Lane | LaneTap) -> None:
        """The ops reach it directly."""

    def pick_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return x[rows]

    def edit(self, logits: Tensor, cells: NDArray[np.int64], changes: NDArray[np.float32]) -> None:
        flat, (penalties, addends) = logits.numpy().reshape(-1), changes
        values = flat[cells]
        flat[cells] = np.where(values > 0, values / penalties, values * penalties) + addends

    def forbid(self, logits: Tensor, allowed: dict[int, NDArray[np.bool_]]) -> None:
        for row, mask in allowed.items():
            logits.numpy()[row][~mask] = -np.inf

    def wait(self) -> None:
        """All is done by the time that a call returns."""
