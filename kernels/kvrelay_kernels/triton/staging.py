"""Packs a step's batch into one pinned buffer, so that it reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Batch
from kvrelay_kernels.triton.launch import Extent

# The block table is last, because it alone varies in length between forwards of equally many rows.
_PARTS = (
    "token_ids",
    "positions",
    "slots",
    "state_targets",
    "row_sequences",
    "query_starts",
    "state_sources",
)


@dataclass(frozen=True)
class _Layout:
    starts: dict[str, int]
    batch: Batch  # views of the device's buffer
    row_sequences: torch.Tensor


class Staging:
    """Where a part lies depends only on the number of rows, so a graph finds every later step's there.

    Two host buffers take turns: the next step is packed while the copy of this one may be pending.
    """

    def __init__(self, device: Device, host: Batch, context_length: int) -> None:
        self._source = {
            name: part.numpy() for name, part in vars(host).items() if isinstance(part, torch.Tensor)
        }
        self._host = host
        self._context_length = context_length
        size = self._starts(_room(len(host.token_ids)))["block_table"] + len(host.block_table)
        self._on_device = device.zeros((size,), torch.int32)
        self._next, self._last = (device.shared((size,), torch.int32) for _ in range(2))
        self._layouts: dict[int, _Layout] = {}
        self._num_packed = 0

    def pack(self, num_rows: int, num_decoding: int | None) -> tuple[Batch, Extent]:
        """Take what the host's batch now holds. `num_decoding` is None if no sequence has a chunk."""
        layout, lengths = self._layout(_room(num_rows)), self._host.lengths(num_rows, self._context_length)
        query_starts = self._source["query_starts"][: lengths["query_starts"]]
        counts = query_starts[1:] - query_starts[:-1]
        source = self._source | {"row_sequences": np.arange(len(counts)).repeat(counts)}
        lengths["row_sequences"] = num_rows
        packed = self._next.numpy()
        for name, length in lengths.items():
            packed[layout.starts[name] : layout.starts[name] + length] = source[name][:length]
        self._num_packed = layout.starts["block_table"] + lengths["block_table"]

        rows = layout.row_sequences[:num_rows]
        if num_decoding is None:
            return layout.batch, Extent(rows, num_rows, num_rows)
        chunks = counts[num_decoding:]
        first_row = int(query_starts[num_decoding])
        return layout.batch, Extent(rows, num_decoding, first_row, len(chunks), int(chunks.max()))

    def upload(self, token_ids: Sequence[int]) -> None:
        """These are the first rows' tokens, if they weren't known when the step was packed."""
        self._next.numpy()[: len(token_ids)] = token_ids
        self._on_device[: self._num_packed].copy_(self._next[: self._num_packed], non_blocking=True)
        self._next, self._last = self._last, self._next

    def _starts(self, room: int) -> dict[str, int]:
        lengths = dict.fromkeys(_PARTS, room) | {"sizes": 4, "ngram_context": room * self._context_length}
        lengths["slots"] *= self._host.num_groups
        return dict(zip([*lengths, "block_table"], np.cumsum([0, *lengths.values()]).tolist(), strict=True))

    def _layout(self, room: int) -> _Layout:
        if room not in self._layouts:
            starts = self._starts(room)
            parts = dict(zip(starts, self._on_device.tensor_split(list(starts.values())[1:]), strict=True))
            row_sequences = parts.pop("row_sequences")
            self._layouts[room] = _Layout(
                starts,
                Batch(**parts, page_size=self._host.page_size, num_groups=self._host.num_groups),
                row_sequences,
            )
        return self._layouts[room]


def _room(num_rows: int) -> int:
    """More than the rows, and whole 16 bytes: Triton compiles again for a pointer aligned otherwise."""
    return max(4, 1 << num_rows.bit_length())
