"""How a runner gets a model's forward done, and the way of the back ends that compute on the host."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.memory import lazy_zeros
from pod_engine.batch import BatchBuilder
from pod_engine.models.parts import Memory, Model
from pod_engine.scheduler.plan import Span


class Forward(Protocol):
    """`launch` and `finish` raise LaneError if the lane failed a whole step."""

    runs_beside_host: bool

    def prepare(self, spans: list[Span], padding: Sequence[int] = ()) -> None:
        """Get the next launch ready. If it runs beside the host, the last one may still be running."""

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        """Return the last hidden rows. `token_ids` are those of a step that was planned ahead."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call. It takes as many rows as a step can decode."""

    def finish(self) -> None:
        """Wait for all that was launched."""


class HostForward:
    runs_beside_host = False

    def __init__(self, model: Model, backend: HostBackend, memory: Memory, builder: BatchBuilder) -> None:
        self._builder = builder
        self._num_rows = 0
        self._model = backend.compile(lambda ops: model.forward(ops, memory), builder.max_rows)
        # The head is a recording of its own, because most rows of a chunk need no logits.
        self._picked = picked = lazy_zeros((builder.max_decode_rows, model.head.inputs), torch.float32)
        self._head = backend.compile(lambda ops: ops.linear(picked, model.head), len(picked))

    def prepare(self, spans: list[Span], padding: Sequence[int] = ()) -> None:
        self._num_rows = self._builder.build(spans, padding)

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        return self._model(self._num_rows, stores_only=stores_only)

    def logits(self, hidden: Tensor) -> Tensor:
        self._picked[: len(hidden)] = hidden
        return self._head(len(hidden))

    def finish(self) -> None:
        pass
