"""Turns a plan's spans into the staging buffers that the kernels read."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_kernels.interface import Batch
from pod_engine.cache.allocator import Slots
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import NO_STATE
from pod_engine.models.side_input import SideInput
from pod_engine.scheduler.draft_costs import MAX_DRAFT_ROWS
from pod_engine.scheduler.plan import Span

Indexes = NDArray[np.intp]


def max_decode_rows(table: RequestTable) -> int:
    """One for each sequence, and their drafts. With padding, a forward may have as many sequences."""
    return table.num_rows + MAX_DRAFT_ROWS


class BatchBuilder:
    """Works on all spans at once, in buffers that it allocates one time."""

    def __init__(
        self, tables: Sequence[RequestTable], max_chunk: int, side_input: SideInput, *, replays: bool = False
    ) -> None:
        """There is a table for each paged cache group. With `replays`, a sequence may have two spans."""
        self.max_chunk = max_chunk
        self.max_decode_rows = max_decode_rows(tables[0])
        max_sequences = self.max_decode_rows + replays * tables[0].num_rows
        self.max_rows = max_chunk + max_sequences
        page_size = tables[0].page_size
        lengths = {
            "sizes": 2,
            "token_ids": self.max_rows,
            "positions": self.max_rows,
            "slots": self.max_rows * len(tables),
            "query_starts": max_sequences + 1,
            "block_table": max_sequences * (tables[0].width // page_size) * len(tables),
            "state_sources": max_sequences,
            "state_targets": self.max_rows,
            "ngram_context": max_sequences * side_input.context_length,
        }
        self._buffers = {name: np.zeros(length, np.int32) for name, length in lengths.items()}
        tensors = {name: torch.from_numpy(buffer) for name, buffer in self._buffers.items()}
        self.batch = Batch(**tensors, page_size=page_size, num_groups=len(tables))
        self._tables = tables
        self._side_input = side_input
        self._counting = np.arange(max(self.max_rows, tables[0].width), dtype=np.int32)

    def build(self, spans: list[Span], padding: Sequence[int] = ()) -> int:
        """Return the number of rows. `padding` is the lengths of sequences that use only the hold page."""
        buffers, hold_row = self._buffers, self._tables[0].hold_row
        facts, token_ids, saving_rows, saved_states = list[int](), list[int](), list[int](), list[int]()
        for span in spans:  # the one pass over Python's objects
            sequence, start, end = span.sequence, span.start, span.end
            facts += (start, end, sequence.allocation.row, span.first_state)
            for length, state in span.states.items():
                saving_rows.append(len(token_ids) + length - 1 - start)
                saved_states.append(state)
            # The token of a step that is planned ahead has yet to be drawn, so 0 holds its place.
            token_ids += span.token_ids or (sequence.token_ids[start:end] or [0]) + span.drafts
        for length in padding:
            facts += (0, length, hold_row, NO_STATE)
        token_ids += (0,) * sum(padding)
        starts, ends, table_rows, first_states = np.array(facts, np.intp).reshape(-1, 4).T
        counts, num_rows = ends - starts, len(token_ids)

        query_starts = buffers["query_starts"][: len(counts) + 1]
        counts.cumsum(out=query_starts[1:])
        positions = buffers["positions"][:num_rows]
        np.add(self._counting[:num_rows], (starts - query_starts[:-1]).repeat(counts), out=positions)
        buffers["token_ids"][:num_rows] = token_ids
        self._describe_pages(table_rows, counts, ends, positions)
        self._spare_slots(spans, query_starts.tolist())
        if padding or saved_states:
            buffers["state_sources"][: len(counts)] = first_states
            buffers["state_targets"][:num_rows] = -1
            buffers["state_targets"][saving_rows] = saved_states
        if (side := self._side_input).context_length:
            context = [token for span in spans for token in side.context(span.sequence.token_ids, span.start)]
            context += side.context([], 0) * len(padding)
            buffers["ngram_context"][: len(context)] = context
        return num_rows

    def written(self, num_rows: int) -> dict[str, Slots]:
        """What the last `build` wrote, for another rank's builder."""
        lengths = self.batch.lengths(num_rows, context_length=0)  # only rank 0 asks for the side input
        return {name: self._buffers[name][:length] for name, length in lengths.items()}

    def overwrite(self, written: dict[str, Slots]) -> None:
        for name, values in written.items():
            self._buffers[name][: len(values)] = values

    def _describe_pages(self, table_rows: Indexes, counts: Indexes, ends: Indexes, positions: Slots) -> None:
        """A sequence has the same row in every group's table, so all groups' slots are found at once."""
        size, num_groups = self.batch.page_size, len(self._tables)
        page_starts = self._counting[: ends.max() : size]
        self._buffers["sizes"][:] = height, width = len(ends), len(page_starts)
        pages = self._buffers["block_table"][: height * width * num_groups].reshape(-1, num_groups)
        for group, table in enumerate(self._tables):
            table.flush()
            pages[:, group] = table.pages[table_rows, :width].ravel()
        pages[(page_starts >= ends[:, None]).ravel().nonzero()] = 0
        own_page, offset = np.divmod(positions, size)
        slots = self._buffers["slots"][: len(positions) * num_groups].reshape(-1, num_groups)
        np.multiply(pages.take(self._counting[:height].repeat(counts) * width + own_page, 0), size, out=slots)
        slots += offset[:, None]

    def _spare_slots(self, spans: list[Span], first_rows: list[int]) -> None:
        """Padding stores nothing. Nor does a chunk in cached pages, which it computes for another group."""
        slots = self._buffers["slots"].reshape(-1, len(self._tables))
        slots[first_rows[len(spans)] : first_rows[-1]] = -1
        for span, first in zip(spans, first_rows, strict=False):
            if span.is_replay:
                slots[first] = -1
            elif span.num_prefill:
                for group, pages in enumerate(span.sequence.allocation.pages):
                    num_spared = max(0, min(pages.num_shared_tokens, span.end) - span.start)
                    slots[first : first + num_spared, group] = -1
