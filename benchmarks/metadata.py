"""Times batch building against its step, and against plain versions that go row by row."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import engine
from benchmarks.race import print_table
from kvrelay_core.request import ChunkPolicy, SamplingParams
from pod_engine.cache.allocator import Slots
from pod_engine.cache.manager import CacheManager, PagedPool
from pod_engine.cache.request_table import RequestTable
from pod_engine.execution.batch import BatchBuilder
from pod_engine.loading.loader import LoadedModel
from pod_engine.models.side_input import SideInput
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.plan import Span, SpanResult
from pod_engine.scheduler.scheduler import Scheduler
from pod_engine.scheduler.sequence import Job, SharedPolicy

ROWS = 32
CONTEXT = 128
_STEPS = 60
# DeepSeek V4's paged groups: the window, ratio-4 entries, the indexer's keys and ratio-128 entries.
V4_WINDOWS, V4_PAGE, _V4_ROWS = (128, None, None, None), 128, 64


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


def row_by_row(spans: list[Span], tables: list[RequestTable]) -> dict[str, Slots]:
    """What a `BatchBuilder` writes, for any cache groups."""
    size, cells = tables[0].page_size, [table.flush() for table in tables]
    width = max(-(-span.end // size) for span in spans)
    token_ids, positions, slots, targets, starts, block_table = [], [], [], [], [0], []
    for span in spans:
        sequence, pages = span.sequence, span.sequence.allocation.pages
        rows = [table[own.index.row] for table, own in zip(cells, pages, strict=True)]
        for at in range(span.start, span.end):
            token_ids.append(
                sequence.token_ids[at] if at < span.drafts_start else span.drafts[at - span.drafts_start]
            )
            positions.append(at)
            slots.append(
                [-1 if at < own.num_shared_tokens else row[at] for row, own in zip(rows, pages, strict=True)]
            )
            targets.append(span.states.get(at + 1, -1))
        starts.append(len(positions))
        block_table.append(np.zeros((width, len(rows)), np.int32))
        for group, row in enumerate(rows):
            numbers = row[: span.end : size] // size
            block_table[-1][: len(numbers), group] = numbers
    lists: dict[str, object] = {
        "sizes": [len(spans), width],
        "token_ids": token_ids,
        "positions": positions,
        "slots": slots,
        "query_starts": starts,
        "block_table": block_table,
        "state_sources": [span.first_state for span in spans],
        "state_targets": targets,
    }
    return {name: np.array(values, np.int32).ravel() for name, values in lists.items()}


def run_v4(args: argparse.Namespace) -> None:
    """The real scheduler with V4's cache groups. No model runs, since the metadata doesn't depend on one."""
    rows = []
    for context in (256, 4096, 32768):
        ours, per_row = _time_v4(context, 100 * args.rounds)
        rows.append([context, round(1e6 * ours), round(1e6 * per_row), f"{per_row / ours:.1f}x"])
    print_table([f"Context of {_V4_ROWS} decode rows", "Batched, us", "Row by row, us", "Ratio"], rows)


def _time_v4(context: int, num_steps: int) -> tuple[float, float]:
    longest = context + 4 * (num_steps + _V4_ROWS)
    tables = [RequestTable(_V4_ROWS, longest, V4_PAGE) for _ in V4_WINDOWS]
    num_pages = 2 * _V4_ROWS * (longest // V4_PAGE + 1)
    pools = [PagedPool(num_pages, *pair) for pair in zip(tables, V4_WINDOWS, strict=True)]
    scheduler = Scheduler(CacheManager(pools, "page", 4 * _V4_ROWS), Drafting(0, 0), longest)
    params, builder = SamplingParams(max_tokens=longest - context), BatchBuilder(tables, longest, SideInput())
    for row in range(_V4_ROWS):
        scheduler.submit(Job(str(row), (row,) * (context - row), params), SharedPolicy(ChunkPolicy(0, 0)))
    ours, per_row = list[float](), list[float]()
    while len(ours) < num_steps:
        plan = scheduler.plan()
        if not plan.num_prefill:
            assert len(plan.spans) == _V4_ROWS
            for table in tables:  # or the first to run would do it for both
                table.flush()
            started = time.perf_counter()
            num_rows = builder.build(plan.spans)
            between = time.perf_counter()
            expected = row_by_row(plan.spans, tables)
            per_row.append(time.perf_counter() - between)
            ours.append(between - started)
            written = builder.written(num_rows)
            assert all(np.array_equal(written[name], values) for name, values in expected.items())
        scheduler.advance(plan, [SpanResult([(0, None)] * span.decodes) for span in plan.spans])
        scheduler.take_events()
    return statistics.median(ours), statistics.median(per_row)
