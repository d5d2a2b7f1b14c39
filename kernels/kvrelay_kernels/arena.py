"""Where packed weights lie: in a pod's own memory, or in a file in memory that a machine's pods share."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvrelay_kernels.memory import lazy_zeros

# Small matrices share a block, or most of them would be too short for a huge page.
_BLOCK_WORDS = 16 << 20
_HUGE_PAGE_BYTES = 2 << 20
_WINDOW_BYTES = 1 << 30  # of a file are mapped at a time, also past its end
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25


class Arena:
    """This class itself is a pod's own memory."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.int32)

    def store(self, shape: Sequence[int], pieces: Iterable[Tensor]) -> Tensor:
        """The pieces' 32-bit words, end to end, for reading only. It may not need to ask for the pieces."""
        if (count := math.prod(shape)) > len(self._unused):
            self._unused = lazy_zeros([max(count, _BLOCK_WORDS)], torch.int32, huge_pages=True)
        words, self._unused = self._unused[:count], self._unused[count:]
        unwritten = words
        for piece in pieces:
            unwritten[: piece.numel()].view(piece.shape).copy_(piece)
            unwritten = unwritten[piece.numel() :]
        return words.view(*shape)

    def finish(self, weights_hash: int) -> bool:
        """After the last `store`. False if another pod has filled it from weights with another hash."""
        return True


class SharedArena(Arena):
    """Every pod stores the same matrices in the same order, and the first to reach one packs it.

    The file only grows, so its length says how far anyone has come, even a pod that died on the way.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._end = 0  # of what this pod has stored
        self._windows: list[_Window] = []

    def store(self, shape: Sequence[int], pieces: Iterable[Tensor]) -> Tensor:
        start, self._end = self._end, self._end + 4 * math.prod(shape)
        if self._is_unwritten():
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # the system takes it from a pod that dies
            try:
                if self._is_unwritten():
                    self._write(start, pieces)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        if not self._windows or self._end > self._windows[-1].end:
            self._windows.append(_Window(self._descriptor, start, max(self._end, start + _WINDOW_BYTES)))
        return self._windows[-1].words(start, self._end).view(*shape)

    def finish(self, weights_hash: int) -> bool:
        own = torch.tensor([weights_hash], dtype=torch.uint64).view(torch.int32)
        stored = self.store(own.shape, [own])
        for window in self._windows:
            window.ask_for_huge_pages(self._end)
        return torch.equal(stored, own)

    def _is_unwritten(self) -> bool:
        return os.fstat(self._descriptor).st_size < self._end

    def _write(self, offset: int, pieces: Iterable[Tensor]) -> None:
        for piece in pieces:
            unwritten = piece.contiguous().numpy().data.cast("B")
            while unwritten:
                count = os.pwrite(self._descriptor, unwritten, offset)
                unwritten, offset = unwritten[count:], offset + count


class _Window:
    """A read-only mapping of part of a file, placed so that the file's huge pages are huge in it too."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self.start, self.end = start - start % _HUGE_PAGE_BYTES, end
        # Python's mmap takes no address, so it only reserves the addresses, and frees them in the end.
        self._memory = mmap.mmap(-1, end - self.start + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._padding = -self._bytes.data_ptr() % _HUGE_PAGE_BYTES
        address, libc = self._bytes.data_ptr() + self._padding, ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype, libc.mmap.argtypes = ctypes.c_long, [ctypes.c_long] * 6
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(address, end - self.start, mmap.PROT_READ, flags, descriptor, self.start) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def words(self, start: int, end: int) -> Tensor:
        return self._bytes.narrow(0, self._padding + start - self.start, end - start).view(torch.int32)

    def ask_for_huge_pages(self, file_bytes: int) -> None:
        """Most systems give shared memory none by themselves. Linux before 6.1 refuses, and is slower."""
        with contextlib.suppress(OSError):
            self._memory.madvise(_MADV_COLLAPSE, self._padding, min(self.end, file_bytes) - self.start)
