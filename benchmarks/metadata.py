"""Times batch building against its step, and against plain versions that go row by row."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
        return tensor_per_row(spans, [table])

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


def tensor_per_row(spans: list[Span], tables: list[RequestTable]) -> dict[str, Tensor]:
    """What a `BatchBuilder` writes, for any cache groups."""
    size, cells = tables[0].page_size, [torch.from_numpy(table.flush()) for table in tables]
    token_ids, positions, slots, targets, pages, starts = [], [], [], [], [], [0]
    for span in spans:
        owned, own_tokens = span.sequence.allocation.pages, span.sequence.token_ids[span.start : span.end]
        rows = [table[own.index.row] for table, own in zip(cells, owned, strict=True)]
        token_ids.append(torch.tensor(own_tokens + span.drafts, dtype=torch.int32))
        positions.append(torch.arange(span.start, span.end, dtype=torch.int32))
        slots.append(torch.stack([row[span.start : span.end] for row in rows], 1))
        for group, own in enumerate(owned):
            if own.num_shared_tokens > span.start:
                slots[-1][: own.num_shared_tokens - span.start, group] = -1
        pages.append(torch.stack([row[: span.end : size] for row in rows], 1) // size)
        targets += [span.states.get(at + 1, -1) for at in range(span.start, span.end)]
        starts.append(starts[-1] + span.end - span.start)
    block_table = pad_sequence(pages, batch_first=True)
    states = {"state_sources": [span.first_state for span in spans], "state_targets": targets}
    lists = {"sizes": [*block_table.shape[:2]], "query_starts": starts} | (states if spans[0].states else {})
    return {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()} | {
        "token_ids": torch.cat(token_ids),
        "positions": torch.cat(positions),
        "slots": torch.cat(slots).flatten(),
        "block_table": block_table.flatten(),
    }


def lists_per_row(spans: list[Span], tables: list[RequestTable]) -> dict[str, Slots]:
    """The same from Python's lists, which cost far less than small tensors."""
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
        for group, (table, own) in enumerate(zip(tables, pages, strict=True)):
            numbers = table.pages[own.index.row, : -(-span.end // size)]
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
        ours, *others = _time_v4(context, 50 * args.rounds)
        rows.append(
            [context, f"{1e6 * ours:.0f}", *(f"{1e6 * each:.0f} ({each / ours:.1f}x)" for each in others)]
        )
    print_table(
        [f"Context of {_V4_ROWS} decode rows", "Batched, us", "Tensors per row", "Lists per row"], rows
    )


def _time_v4(context: int, num_steps: int) -> list[float]:
    longest = context + 4 * (num_steps + _V4_ROWS)
    tables = [RequestTable(_V4_ROWS, longest, V4_PAGE) for _ in V4_WINDOWS]
    num_pages = 2 * _V4_ROWS * (longest // V4_PAGE + 1)
    pools = [PagedPool(num_pages, *pair) for pair in zip(tables, V4_WINDOWS, strict=True)]
    scheduler = Scheduler(CacheManager(pools, "page", 4 * _V4_ROWS), Drafting(0, 0), longest)
    params, builder = SamplingParams(max_tokens=longest - context), BatchBuilder(tables, longest, SideInput())
    for row in range(_V4_ROWS):
        scheduler.submit(Job(str(row), (row,) * (context - row), params), SharedPolicy(ChunkPolicy(0, 0)))
    builds: list[Callable[[list[Span]], object]] = [
        builder.build,
        *(partial(plain, tables=tables) for plain in (tensor_per_row, lists_per_row)),
    ]
    samples: list[float] = []
    while len(samples) < 3 * num_steps:
        plan = scheduler.plan()
        if not plan.num_prefill:  # they take turns, so that none warms the CPU's caches for another
            assert len(plan.spans) == _V4_ROWS
            started = time.perf_counter()
            builds[len(samples) % 3](plan.spans)
            samples.append(time.perf_counter() - started)
        scheduler.advance(plan, [SpanResult([(0, None)] * span.decodes) for span in plan.spans])
        scheduler.take_events()
    return [statistics.median(samples[turn::3]) for turn in range(3)]
