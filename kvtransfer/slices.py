"""Where a rank's bytes lie in the whole model's slot or state, which is the form in which they travel."""

from collections.abc import Iterable
from typing import NamedTuple

from pod_engine.ranks.spread import Spread

FLOAT_BYTES = 4


class Run(NamedTuple):
    own: int  # where it starts in the rank's slot or state
    whole: int
    length: int


def slot_runs(spread: Spread, rank: int) -> list[Run]:
    shape, heads = spread.shape, spread.kv_heads[rank]
    head_bytes, count = shape.head_dim * shape.dtype.itemsize, 2 * shape.num_layers
    own, whole = len(heads) * head_bytes, shape.num_heads * head_bytes
    runs = [Run(index * own, index * whole + heads.start * head_bytes, own) for index in range(count)]
    return _joined([*runs, Run(count * own, count * whole, shape.slot_bytes - count * whole)])


def state_runs(spread: Spread, rank: int) -> list[Run]:
    runs, start = [], 0
    for field in spread.state_fields:
        heads = spread.state_heads[rank] if field.by_head else range(1)
        size = field.width * FLOAT_BYTES
        runs.append(Run(field.start * FLOAT_BYTES, start + heads.start * size, len(heads) * size))
        start += size * (spread.state_heads[-1].stop if field.by_head else 1)
    return _joined(runs)


def within(runs: list[Run], start: int, end: int) -> list[Run]:
    """Their parts in this range of the whole, which then counts from `start`."""
    bounds = ((run, max(run.whole, start), min(run.whole + run.length, end)) for run in runs)
    return [
        Run(run.own + first - run.whole, first - start, last - first)
        for run, first, last in bounds
        if first < last
    ]


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if (
            joined
            and (last := joined[-1]).own + last.length == run.own
            and last.whole + last.length == run.whole
        ):
            joined[-1] = last._replace(length=last.length + run.length)
        elif run.length:
            joined.append(run)
    return joined
