"""How a runner gets a model's forward done, and the way of the back ends that compute on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.memory import lazy_zeros
from pod_engine.cache.allocator import Slots
from pod_engine.execution.batch import BatchBuilder
from pod_engine.models.context import ForwardContext, Model
from pod_engine.models.hidden_rows import HiddenMove
from pod_engine.scheduler.plan import Span


class Forward(Protocol):
    """`launch` and `finish` raise SideInputError if a whole step lacked its side input."""

    runs_beside_host: bool

    def prepare(self, spans: list[Span], padding: Sequence[int] = ()) -> None:
        """Get the next launch ready. If it runs beside the host, the last one may still be running."""

    def copy_slots(self, group: int, source: Slots, target: Slots) -> None: ...

    def move_hidden(self, move: HiddenMove) -> None: ...

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        """Return the last hidden rows. `token_ids` are those of a step that was planned ahead."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call. It takes as many rows as a step can decode."""

    def finish(self) -> None:
        """Wait for all that was launched."""


JoinLogits = Callable[[Tensor], Tensor]  # from one rank's part of the vocabulary to the whole


class LocalForward(Forward, ABC):
    """One process's forward."""

    def __init__(self, context: ForwardContext, builder: BatchBuilder, join: JoinLogits | None) -> None:
        self.context = context
        self.builder = builder
        self._join = join or (lambda logits: logits)

    def prepare(self, spans: list[Span], padding: Sequence[int] = ()) -> None:
        self.stage(*self.build(spans, padding))

    def copy_slots(self, group: int, source: Slots, target: Slots) -> None:
        pool = self.context.pools[group]
        pool.write(target, pool.read(source))

    def move_hidden(self, move: HiddenMove) -> None:
        assert self.context.hidden_rows
        self.context.hidden_rows.move(move)

    @abstractmethod
    def build(self, spans: list[Span], padding: Sequence[int]) -> tuple[int, int | None]:
        """Fill the builder's buffers, and return the arguments for `stage`."""

    @abstractmethod
    def stage(self, num_rows: int, num_decoding: int | None) -> None:
        """Have the next launch run what those buffers hold."""


class HostForward(LocalForward):
    runs_beside_host = False

    def __init__(
        self,
        model: Model,
        backend: HostBackend,
        context: ForwardContext,
        builder: BatchBuilder,
        join: JoinLogits | None = None,
    ) -> None:
        super().__init__(context, builder, join)
        self._num_rows = 0
        self._model = backend.compile(lambda ops: model.forward(ops, context), builder.max_rows)
        # The head is a recording of its own, because most rows of a chunk need no logits.
        self._picked = picked = lazy_zeros((builder.max_decode_rows, model.head.inputs), torch.float32)
        self._head = backend.compile(lambda ops: ops.linear(picked, model.head), len(picked))

    def build(self, spans: list[Span], padding: Sequence[int]) -> tuple[int, int | None]:
        return self.builder.build(spans, padding), None

    def stage(self, num_rows: int, num_decoding: int | None) -> None:
        self._num_rows = num_rows

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        return self._model(self._num_rows, stores_only=stores_only)

    def logits(self, hidden: Tensor) -> Tensor:
        self._picked[: len(hidden)] = hidden
        return self._join(self._head(len(hidden)))

    def finish(self) -> None:
        pass
