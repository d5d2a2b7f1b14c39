"""--host-cache-mib: a store in one buffer of host memory, which is pinned on a GPU pod."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_core.tiers import MARK, Key
from kvrelay_kernels.device import Device
from kvrelay_kernels.memory import lazy_zeros
from kvtransfer.tiers.blocks import Block
from kvtransfer.tiers.store import Store

# Blocks of every size are cut into cells of this one, so no room is lost between them.
_CELL_BYTES = 4096


@dataclass(slots=True)
class _Entry:
    cells: NDArray[np.int32]
    size: int
    checksum: bytes
    save: int  # the last that used it


class HostStore(Store):
    def __init__(self, budget_bytes: int, device: Device) -> None:
        super().__init__(budget_bytes)
        shape = (budget_bytes // _CELL_BYTES, _CELL_BYTES)
        self._cells = lazy_zeros(shape, torch.uint8, huge_pages=True).numpy()
        device.share(self._cells, self)
        self._free = np.arange(len(self._cells), dtype=np.int32)[::-1].copy()  # a stack of `_num_free`
        self._num_free = len(self._free)
        self._entries: dict[Key, _Entry] = {}
        self._by_save = OrderedDict[
            int, dict[Key, None]
        ]()  # the oldest first, and each in the order of its keys
        self._save_numbers = itertools.count(1)
        self._save = 0

    def begin_save(self, keys: Sequence[Key]) -> set[Key]:
        self._save = next(self._save_numbers)
        held = [key for key in keys if key in self._entries]
        for key in held:
            self._enter(key, self._leave(key))
        return set(held)

    def put(self, entries: Mapping[Key, Block]) -> bool:
        for key, (data, checksum) in entries.items():
            if not self._make_room(num_cells := -(-len(data) // _CELL_BYTES)):
                return False
            self._num_free -= num_cells
            cells = self._free[self._num_free :][:num_cells][::-1].copy()
            padded = data.ljust(num_cells * _CELL_BYTES, b"\0")
            self._cells[cells] = np.frombuffer(padded, np.uint8).reshape(-1, _CELL_BYTES)
            self._enter(key, _Entry(cells, len(data), checksum, self._save))
            self._note_marks([key.page_hash] * (key.group == MARK), stored=True)
        return True

    def get(self, keys: Sequence[Key]) -> dict[Key, Block]:
        return {
            key: Block(self._cells[entry.cells].ravel()[: entry.size].tobytes(), entry.checksum)
            for key in keys
            if (entry := self._entries.get(key))
        }

    def discard(self, keys: Sequence[Key]) -> None:
        for key in filter(self._entries.__contains__, keys):
            cells = self._leave(key).cells
            self._free[self._num_free :][: len(cells)] = cells[::-1]
            self._num_free += len(cells)
            self._note_marks([key.page_hash] * (key.group == MARK), stored=False)

    def survey(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        self.used_bytes = (len(self._free) - self._num_free) * _CELL_BYTES
        return super().survey()

    def _make_room(self, num_cells: int) -> bool:
        while self._num_free < num_cells <= len(self._free):
            if (oldest := next(iter(self._by_save))) == self._save:
                break
            self.discard([next(reversed(self._by_save[oldest]))])
        return num_cells <= self._num_free

    def _enter(self, key: Key, entry: _Entry) -> None:
        self._entries[key], entry.save = entry, self._save
        self._by_save.setdefault(self._save, {})[key] = None

    def _leave(self, key: Key) -> _Entry:
        entry = self._entries.pop(key)
        del self._by_save[entry.save][key]
        if not self._by_save[entry.save]:
            del self._by_save[entry.save]
        return entry
