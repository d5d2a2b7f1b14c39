"""What a model is to the engine, and what its forward runs against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Batch, Ops
from kvrelay_kernels.kv_pool import KVPool
from kvrelay_kernels.weights import Matrix
from pod_engine.models.hidden_rows import HiddenRows
from pod_engine.models.side_input import SideInput


@dataclass(frozen=True)
class ForwardContext:
    """All that a forward reads and writes besides its weights."""

    batch: Batch
    pools: list[KVPool]  # by cache group
    states: Tensor  # [states, width] float32; no columns in a model without recurrent state
    side_input: SideInput
    device: Device
    sum_over_ranks: Callable[[Tensor], None] | None = None  # in place. None if there is one rank
    route_group: int | None = None  # the cache group that keeps each token's experts, if one does
    hidden_rows: HiddenRows | None = None  # with an MTP layer

    def give_hidden(self, ops: Ops, hidden: Tensor) -> Tensor:
        """A model with an MTP layer, and that layer, call this on what the layer's next row takes."""
        if self.hidden_rows:
            self.hidden_rows.give(ops, hidden)
        return hidden

    def all_reduce(self, ops: Ops, own_part: Tensor) -> Tensor:
        if self.sum_over_ranks:
            ops.collective(own_part, self.sum_over_ranks)
        return own_part


class Block(Protocol):
    """Attention, a delta net, an MLP or experts. Its input and its output are the same on every rank."""

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor: ...


class Model(Protocol):
    @property
    def head(self) -> Matrix:
        """For this rank's part of the vocabulary."""

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        """[rows, hidden_size], ready for the head."""


class MtpLayer(Model, Protocol):
    """Each row takes a token and the hidden row before it, and predicts the token after it."""

    @property
    def hidden_width(self) -> int: ...
