"""Turns a plan's spans into the staging buffers that the kernels read."""

from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.lane import Lane
from pod_engine.cache.allocator import Slots
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import NO_STATE
from pod_engine.scheduler.drafting import MAX_DRAFT_ROWS
from pod_engine.scheduler.plan import Span


def max_decode_rows(table: RequestTable) -> int:
    """One for each sequence, and their drafts. With padding, a forward may have as many sequences."""
    return table.num_rows + MAX_DRAFT_ROWS


class BatchBuilder:
    """Works on all spans at once, in buffers that it allocates one time."""

    def __init__(self, table: RequestTable, max_chunk: int, lane: Lane | None = None) -> None:
        self.max_chunk = max_chunk
        self.max_decode_rows = max_sequences = max_decode_rows(table)
        self.max_rows = max_chunk + self.max_decode_rows
        max_pages = table.width // table.page_size
        lengths = {
            "sizes": 2,
            "token_ids": self.max_rows,
            "positions": self.max_rows,
            "slots": self.max_rows,
            "query_starts": max_sequences + 1,
            "block_table": max_sequences * max_pages,
            "state_sources": max_sequences,
            "state_targets": self.max_rows,
            "ngram_context": max_sequences * (lane.context_length if lane else 0),
        }
        self._buffers = {name: np.zeros(length, np.int32) for name, length in lengths.items()}
        tensors = {name: torch.from_numpy(buffer) for name, buffer in self._buffers.items()}
        self.batch = Batch(**tensors, page_size=table.page_size)
        self._table = table
        self._lane = lane
        self._counting = np.arange(self.max_rows, dtype=np.int32)

    def build(self, spans: list[Span], padding: Sequence[int] = ()) -> int:
        """Return the number of rows. `padding` is the lengths of sequences that use only the hold page."""
        table, size, buffers = self._table.flush(), self._table.page_size, self._buffers
        bounds: list[int] = []
        token_ids: list[int] = []
        for span in spans:
            start, end = span.start, span.end
            bounds += (span.sequence.allocation.index.row, start, end)
            token_ids += span.sequence.token_ids[start:end] or [0]  # a step ahead, it is still to be drawn
            token_ids += span.drafts
        for length in padding:
            bounds += (self._table.hold_row, 0, length)
        num_padding, num_real_rows = len(padding), len(token_ids)
        token_ids += (0,) * sum(padding)
        table_rows, starts, ends = np.array(bounds, np.int32).reshape(-1, 3).T
        counts, num_sequences, num_rows = ends - starts, len(table_rows), len(token_ids)

        query_starts = buffers["query_starts"][: num_sequences + 1]
        counts.cumsum(out=query_starts[1:])
        positions = buffers["positions"][:num_rows]
        np.add(self._counting[:num_rows], (starts - query_starts[:-1]).repeat(counts), out=positions)
        buffers["token_ids"][:num_rows] = token_ids
        buffers["slots"][:num_rows] = table[table_rows.repeat(counts), positions]
        buffers["slots"][num_real_rows:num_rows] = -1

        longest = int(ends.max())
        width = -(-longest // size)
        block_table = buffers["block_table"][: num_sequences * width].reshape(num_sequences, width)
        np.floor_divide(table[table_rows, :longest:size], size, out=block_table)
        block_table *= self._counting[:longest:size] < ends[:, None]
        buffers["sizes"][:] = num_sequences, width
        if num_padding or spans[0].states:
            self._describe_states(spans, num_padding, query_starts.tolist())
        if lane := self._lane:
            context = [token for span in spans for token in lane.context(span.sequence.token_ids, span.start)]
            context += [lane.eos] * lane.context_length * num_padding
            buffers["ngram_context"][: len(context)] = context
        return num_rows

    def written(self, num_rows: int) -> dict[str, Slots]:
        """What the last `build` wrote, for another rank's builder."""
        lengths = self.batch.lengths(num_rows, context_length=0)  # only rank 0 asks the lane
        return {name: self._buffers[name][:length] for name, length in lengths.items()}

    def overwrite(self, written: dict[str, Slots]) -> None:
        for name, values in written.items():
            self._buffers[name][: len(values)] = values

    def _describe_states(self, spans: list[Span], num_padding: int, query_starts: list[int]) -> None:
        sources, targets, slots = (
            self._buffers[name] for name in ("state_sources", "state_targets", "slots")
        )
        sources[: len(spans) + num_padding] = [span.first_state for span in spans] + [NO_STATE] * num_padding
        targets[: query_starts[-1]] = -1
        rows, states = list[int](), list[int]()
        for span, first in zip(spans, query_starts, strict=False):
            rows += [first + length - 1 - span.start for length in span.states]
            states += span.states.values()
            # Rows that only bring the state up to the end of cached pages leave those pages alone.
            num_replayed = (
                min(span.sequence.allocation.tip.depth * self._table.page_size, span.end) - span.start
            )
            if num_replayed > 0:
                slots[first : first + num_replayed] = -1
        targets[rows] = states
