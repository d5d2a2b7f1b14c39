"""The hidden rows that go from a model to its MTP layer, and from one of that layer's guesses to the next."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Ops


@dataclass
class HiddenMove:
    """Makes the inputs of the MTP layer's next forward, and then keeps some outputs for later steps."""

    sources: list[int]  # for each input, a row of the latest forward
    restored: list[tuple[int, int]] = field(default_factory=list)  # inputs that come from a place instead
    blank: list[int] = field(default_factory=list)  # inputs that have no token before them
    kept: list[tuple[int, int]] = field(default_factory=list)  # rows of the latest forward, and their places


class HiddenRows:
    """Every rank has the same. The buffers never move, so recordings and graphs may copy to and from them."""

    def __init__(self, device: Device, max_rows: int, places: Tensor) -> None:
        """`places` is [places, width]: some columns of the recurrent states, or a row for each sequence."""
        own_memory = device if device.is_gpu else Device()
        self._outputs, self._inputs = (
            own_memory.zeros((max_rows, places.shape[1]), torch.float32) for _ in range(2)
        )
        self._places = places
        self._device = device

    def give(self, ops: Ops, hidden: Tensor) -> None:
        def copy(rows: Tensor) -> None:
            self._outputs[: len(rows)] = rows

        ops.collective(hidden, copy)

    def take(self, ops: Ops, hidden: Tensor) -> Tensor:
        """Overwrite this activation with the inputs."""

        def copy(rows: Tensor) -> None:
            rows.copy_(self._inputs[: len(rows)])

        ops.collective(hidden, copy)
        return hidden

    def move(self, move: HiddenMove) -> None:
        inputs = self._inputs[: len(move.sources)]
        torch.index_select(self._outputs, 0, self._indexes(move.sources), out=inputs)
        if move.restored:
            rows, places = self._indexes(move.restored).T
            inputs[rows] = self._places[places]
        if move.blank:
            inputs[self._indexes(move.blank)] = 0
        if move.kept:
            rows, places = self._indexes(move.kept).T
            self._places[places] = self._outputs[rows]

    def _indexes(self, values: list[int] | list[tuple[int, int]]) -> Tensor:
        return self._device.send(np.array(values, np.int64))
