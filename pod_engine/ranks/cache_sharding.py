"""Where each rank's bytes lie in the whole model's slot or state, which is the form in which they travel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pod_engine.ranks.shard_plan import own_heads


class Section(NamedTuple):
    """A stretch of a slot or a state, in bytes."""

    own_start: int  # in a rank's own. It is the same on every rank
    part_bytes: int
    num_parts: int = 0  # which the ranks share out; 0 for one part that they all hold


class Run(NamedTuple):
    own: int  # where it starts in the rank's slot or state
    whole: int
    length: int


@dataclass(frozen=True)
class CacheSharding:
    sections: Sequence[Section]
    num_ranks: int

    @property
    def whole_bytes(self) -> int:
        return sum(section.part_bytes * (section.num_parts or 1) for section in self.sections)

    def runs(self, rank: int) -> list[Run]:
        runs, start = list[Run](), 0
        for own_start, size, num_parts in self.sections:
            parts = own_heads(num_parts or 1, rank, self.num_ranks)
            run = Run(own_start, start + parts.start * size, len(parts) * size)
            if runs and (last := runs[-1])[:2] == (run.own - last.length, run.whole - last.length):
                runs[-1] = last._replace(length=last.length + run.length)
            elif run.length:
                runs.append(run)
            start += size * (num_parts or 1)
        return runs


def runs_within(runs: list[Run], start: int, end: int) -> list[Run]:
    """Their parts in this range of the whole, which then counts from `start`."""
    bounds = ((run, max(run.whole, start), min(run.whole + run.length, end)) for run in runs)
    return [
        Run(run.own + first - run.whole, first - start, last - first)
        for run, first, last in bounds
        if first < last
    ]
