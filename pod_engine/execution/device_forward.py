"""A forward on the Triton back end: one upload, then a graph for decode rows, or launches for chunks."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.triton.backend import TritonBackend
from kvrelay_kernels.triton.launch import Extent
from kvrelay_kernels.triton.staging import Staging
from pod_engine.execution.batch import BatchBuilder
from pod_engine.execution.forward import JoinLogits, LocalForward
from pod_engine.models.context import ForwardContext, Model
from pod_engine.scheduler.plan import Span

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320)


class DeviceForward(LocalForward):
    """A step with no chunk is padded up to a bucket's rows, and replays that bucket's graph."""

    runs_beside_host = True

    def __init__(
        self,
        model: Model,
        backend: TritonBackend,
        context: ForwardContext,
        builder: BatchBuilder,
        join: JoinLogits | None = None,
    ) -> None:
        # The context's pools may be replaced until the first graph is captured.
        super().__init__(context, builder, join)
        self.buckets = [
            *(size for size in _BUCKETS if size < builder.max_decode_rows),
            builder.max_decode_rows,
        ]
        self._model = model
        self._backend = backend
        self._staging = Staging(backend.device, builder.batch, context.side_input.context_length)
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        self._prepared: Callable[[], Tensor]

    def build(self, spans: list[Span], padding: Sequence[int]) -> tuple[int, int | None]:
        """Spans with a chunk come last."""
        has_chunk = [bool(span.num_prefill) for span in spans] + [length > 1 for length in padding]
        if any(has_chunk):
            return self.builder.build(spans, padding), has_chunk.index(True)
        num_rows = sum(span.end - span.start for span in spans)
        bucket = self.buckets[bisect.bisect_left(self.buckets, num_rows + len(padding))]
        return self.builder.build(spans, [1] * (bucket - num_rows)), None

    def stage(self, num_rows: int, num_decoding: int | None) -> None:
        batch, extent = self._staging.pack(num_rows, num_decoding)
        graph = self._graphs.get(num_rows) if num_decoding is None else None
        self._prepared = graph or partial(self._run_model, batch, extent)

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        self._staging.upload(token_ids)
        if self.context.side_input.has_lane:
            self._backend.begin_forward()
        return self._prepared()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._join(self._backend.logits(hidden, self._model.head))

    def finish(self) -> None:
        if self.context.side_input.has_lane:
            self._backend.end_forward()
        else:
            self._backend.wait()

    def rehearse(self, chunk: int) -> None:
        """Launch every kernel that a chunk, sampling or a transfer needs, which compiles it."""
        backend = self._backend
        self.prepare([], [1] * (self.builder.max_decode_rows - 1) + [chunk])
        rows = list(range(self.builder.max_decode_rows))
        logits = self.logits(backend.pick_rows(self.launch(), rows))
        raw_logits = backend.pick_rows(logits, rows)
        backend.edit(logits, np.zeros(1, np.int64), np.ones((2, 1), np.float32))
        backend.forbid(logits, {0: np.ones(logits.shape[1], np.bool_)})
        token_ids = backend.sample(logits, np.zeros((len(logits), 5)))
        backend.score(raw_logits, backend.pick_rows(token_ids[:, None], rows)[:, 0], 0)
        hold_slot = np.zeros(1, np.int32)
        for pool in self.context.pools:
            pool.write(hold_slot, pool.read(hold_slot))
        self.finish()

    def capture(self) -> None:
        """Largest first, so that the smaller graphs fit into the memory that it has taken."""
        for bucket in reversed(self.buckets):
            self.prepare([], [1] * bucket)
            self.launch()  # nothing may compile or load during a capture
            self.finish()
            self._graphs[bucket] = self._backend.device.capture(self._prepared)

    def _run_model(self, batch: Batch, extent: Extent) -> Tensor:
        ops = self._backend.ops(self.context.pools[0].shape.dtype, extent)
        return self._model.forward(ops, replace(self.context, batch=batch))
