"""The native n-gram lane (csrc/lane/), which every back end uses, and the tables that it serves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.native import _core
from kvrelay_kernels.native._core import (
    IQ4_LEVELS,
    LANE_COUNTERS,
    LANE_OUTCOMES,
    LaneError,
    NgramDrafter,
    RowFormat,
    row_bytes,
)

__all__ = [
    "IQ4_LEVELS",
    "LANE_COUNTERS",
    "LANE_OUTCOMES",
    "Lane",
    "LaneError",
    "LaneTap",
    "NgramDrafter",
    "RowFormat",
    "Shard",
    "Table",
    "row_bytes",
]

_TAP_POLL_S = 20e-6


@dataclass(frozen=True)
class Shard:
    path: Path
    offset: int  # of its first row in the file
    rows: int


@dataclass(frozen=True)
class Table:
    format: RowFormat
    row_values: int
    shards: list[Shard]  # equally long, but the last may be shorter
    multipliers: list[int]  # one for each token of the longest n-gram
    head_sizes: list[int]  # the heads of 2-grams, then as many of 3-grams, and so on
    head_offsets: list[int]
    scale: float = 1.0  # of FP8 values


class Lane(_core.Lane):
    """Raises ValueError if a table's files don't hold every row that a token can name."""

    rank = 0

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        eos: int,
        vocab_size: int,
        max_tokens: int,
        max_sequences: int,
        cache_bytes: int,
        max_decode_tokens: int = 1,
        num_ranks: int = 1,
        spin_s: float = 0.0,
        timeout_s: float = 30.0,
    ) -> None:
        limits = (max_tokens, max_sequences, max_decode_tokens)
        super().__init__(tables, eos, vocab_size, *limits, num_ranks, cache_bytes, spin_s, timeout_s)
        self.tables = tables
        self.eos = eos
        self.context_length = len(tables[0].multipliers) - 1

    def context(self, token_ids: list[int], position: int) -> list[int]:
        """The tokens before a position that its n-grams reach."""
        start = position - self.context_length
        return [self.eos] * -start + token_ids[max(start, 0) : position]


class LaneTap:
    """Another rank's side of a lane: its result buffer, mapped from the lane's process.

    Rank 0 writes every request and releases every result. A rank may wait only once a collective has shown
    that the request is written. Rank 0 also gets the outcome, and gives up on a lane that has stalled.
    """

    def __init__(
        self, tables: Sequence[Table], path: str, rank: int, layout: dict[str, tuple[int, int]]
    ) -> None:
        self.tables = tables
        self.context_length = len(tables[0].multipliers) - 1
        self.rank = rank
        self._memory = np.asarray(np.memmap(path, np.uint8, "r+"))
        self._layout = layout

    def shared_memory(self) -> NDArray[np.uint8]:
        return self._memory

    def layout(self, rank: int) -> dict[str, tuple[int, int]]:
        return self._layout

    def wait(self, rank: int) -> None:
        requested, ready = (self._part(name).view(np.uint64) for name in ("requested", "ready"))
        while ready[0] // LANE_OUTCOMES < requested[0]:
            time.sleep(_TAP_POLL_S)

    def result(self, rank: int, table: int) -> NDArray[np.uint8]:
        own = self.tables[table]
        return self._part(f"rows {table}").reshape(
            -1, len(own.head_sizes), row_bytes(own.format, own.row_values)
        )

    def _part(self, name: str) -> NDArray[np.uint8]:
        return self._memory[slice(*self._layout[name])]
