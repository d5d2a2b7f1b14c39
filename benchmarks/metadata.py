"""Times batch building for 32 decode rows, against its step and against building a tensor for each row."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import engine
from pod_engine.execution.batch import BatchBuilder
from pod_engine.loading.loader import LoadedModel
from pod_engine.scheduler.plan import Span

ROWS = 32
CONTEXT = 128
_STEPS = 60


@dataclass(frozen=True)
class Timings:
    """Medians, in seconds."""

    step: float
    ours: float
    per_row: float


def measure(model: LoadedModel) -> Timings:
    """Each builder runs right after a forward, which has emptied the CPU's caches, as it does in a pod."""
    table, scheduler = model.scheduler.cache.paged[0].table, model.scheduler
    builder = BatchBuilder([table], table.width, model.runner.context.side_input)
    for row in range(ROWS):
        engine.submit(model, str(row), CONTEXT - row, 4 * _STEPS)
    while scheduler.load().backlog_tokens:
        engine.step(model)

    def per_row(spans: list[Span]) -> dict[str, Tensor]:
        return _tensor_per_row(spans, torch.from_numpy(table.flush()), table.page_size)

    builds: list[Callable[[list[Span]], object]] = [builder.build, per_row]
    steps: list[float] = []
    samples: list[list[float]] = [[], []]
    for index in range(2 * _STEPS):
        plan = scheduler.plan()
        assert len(plan.spans) == ROWS
        started = time.perf_counter()
        builds[index % 2](plan.spans)
        samples[index % 2].append(time.perf_counter() - started)

        builder.build(plan.spans)
        for name, expected in per_row(plan.spans).items():
            assert torch.equal(getattr(builder.batch, name)[: len(expected)], expected), name
        started = time.perf_counter()
        scheduler.advance(plan, model.runner.run(plan))
        steps.append(time.perf_counter() - started)
    for row in range(ROWS):
        scheduler.cancel(str(row))
    return Timings(*(statistics.median(values) for values in (steps, *samples)))


def _tensor_per_row(spans: list[Span], table: Tensor, page_size: int) -> dict[str, Tensor]:
    token_ids, positions, slots, pages, starts = [], [], [], [], [0]
    for span in spans:
        row = table[span.sequence.allocation.pages[0].index.row]
        token_ids.append(torch.tensor(span.sequence.token_ids[span.start : span.end], dtype=torch.int32))
        positions.append(torch.arange(span.start, span.end, dtype=torch.int32))
        slots.append(row[span.start : span.end])
        pages.append(row[: span.end : page_size] // page_size)
        starts.append(starts[-1] + span.end - span.start)
    return {
        "token_ids": torch.cat(token_ids),
        "positions": torch.cat(positions),
        "slots": torch.cat(slots),
        "query_starts": torch.tensor(starts, dtype=torch.int32),
        "block_table": pad_sequence(pages, batch_first=True).flatten(),
    }
