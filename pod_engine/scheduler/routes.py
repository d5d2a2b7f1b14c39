"""Takes the routed experts that a job asks for out of their cache group."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvrelay_core import routed_experts
from kvrelay_core.request import PromptRoutes
from pod_engine.cache.allocator import Slots
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.spec import RouteSpec, expert_bytes
from pod_engine.scheduler.plan import Span, SpanResult
from pod_engine.scheduler.sequence import Sequence


class RouteReader:
    def __init__(self, spec: RouteSpec, table: RequestTable, read_slots: Callable[[Slots], bytes]) -> None:
        """`table` and `read_slots` are that group's."""
        self._spec = spec
        self._table = table
        self._read_slots = read_slots
        self._expert_bytes = expert_bytes(spec.num_experts)

    def of_prompt(self, sequence: Sequence) -> Iterator[PromptRoutes]:
        """Once it is computed. The last token's come with the first token of the answer."""
        if (start := sequence.job.params.routed_experts_prompt_start) is None:
            return
        slots = self._table.read(sequence.allocation.row, start, max(start, len(sequence.job.prompt) - 1))
        for piece in routed_experts.pieces(self._read(slots).tobytes()):
            yield PromptRoutes(self._spec.num_model_layers, self._spec.top_k, self._expert_bytes, piece)

    def add_to(self, results: list[SpanResult], spans: list[Span]) -> None:
        """One read serves a whole step. Call it before any of the step's pages is traded or freed."""
        table, asking, slots = self._table.flush(), list[SpanResult](), list[Slots]()
        for span, result in zip(spans, results, strict=True):
            if result.tokens and span.sequence.job.params.routed_experts_prompt_start is not None:
                first = span.start + span.num_prefill
                slots.append(table[span.sequence.allocation.row, first : first + len(result.tokens)])
                asking.append(result)
        if asking:
            rows = iter(self._read(np.concatenate(slots)))
            for result in asking:
                result.routes = tuple(next(rows).tobytes() for _ in result.tokens)

    def _read(self, slots: Slots) -> NDArray[np.uint8]:
        """[slots, the model's layers, one layer's bytes], with zeros for a dense layer."""
        spec = self._spec
        rows = np.zeros((len(slots), spec.num_model_layers, spec.top_k * self._expert_bytes), np.uint8)
        if len(slots):
            stored = np.frombuffer(self._read_slots(slots), np.uint8).reshape(len(slots), -1)
            rows[:, spec.layers] = stored[:, : spec.num_bytes].reshape(len(slots), len(spec.layers), -1)
        return rows
