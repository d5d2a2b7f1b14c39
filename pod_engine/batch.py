"""Turns a plan's spans into the staging buffers that the kernels read."""

import numpy as np
import torch

from kvrelay_kernels.interface import Batch
from pod_engine.cache.request_table import RequestTable
from pod_engine.scheduler.plan import Span


class BatchBuilder:
    """Works on all spans at once, in buffers that it allocates one time."""

    def __init__(self, table: RequestTable) -> None:
        self.max_rows = table.width + table.num_rows  # the largest chunk, and a decode row per sequence
        max_pages = table.width // table.page_size
        lengths = {
            "sizes": 2,
            "token_ids": self.max_rows,
            "positions": self.max_rows,
            "slots": self.max_rows,
            "query_starts": table.num_rows + 1,
            "block_table": table.num_rows * max_pages,
        }
        self._buffers = {name: np.zeros(length, np.int32) for name, length in lengths.items()}
        tensors = {name: torch.from_numpy(buffer) for name, buffer in self._buffers.items()}
        self.batch = Batch(**tensors, page_size=table.page_size)
        self._table = table
        self._counting = np.arange(self.max_rows, dtype=np.int32)

    def build(self, spans: list[Span], num_padding: int = 0) -> int:
        """Return the number of rows. Padding rows read the hold page and store nothing."""
        table, size, buffers = self._table.flush(), self._table.page_size, self._buffers
        bounds: list[int] = []
        token_ids: list[int] = []
        for span in spans:
            start, end = span.start, span.end
            bounds += (span.sequence.holding.index.row, start, end)
            token_ids += span.sequence.token_ids[start:end]
        bounds += (self._table.hold_row, 0, 1) * num_padding
        token_ids += (0,) * num_padding
        table_rows, starts, ends = np.array(bounds, np.int32).reshape(-1, 3).T
        counts, num_sequences, num_rows = ends - starts, len(table_rows), len(token_ids)

        query_starts = buffers["query_starts"][: num_sequences + 1]
        counts.cumsum(out=query_starts[1:])
        positions = buffers["positions"][:num_rows]
        np.add(self._counting[:num_rows], (starts - query_starts[:-1]).repeat(counts), out=positions)
        buffers["token_ids"][:num_rows] = token_ids
        buffers["slots"][:num_rows] = table[table_rows.repeat(counts), positions]
        buffers["slots"][num_rows - num_padding : num_rows] = -1

        longest = int(ends.max())
        width = -(-longest // size)
        block_table = buffers["block_table"][: num_sequences * width].reshape(num_sequences, width)
        np.floor_divide(table[table_rows, :longest:size], size, out=block_table)
        block_table *= self._counting[:longest:size] < ends[:, None]
        buffers["sizes"][:] = num_sequences, width
        return num_rows
