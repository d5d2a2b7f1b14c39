"""Pools that the machine's other pods can read.

They lie in a file in memory that has no path (a memfd). So the size of /dev/shm does not matter, and the
memory goes with the last process that uses it, however that ends.
"""

import math
import mmap
import os
import secrets
import weakref
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from kvrelay_kernels.device import Device


class SharedMemory(Device):
    """The CPU, with such a file. `open_memory` takes its `file_name`.

    Pools lie in it if the pod `exports` pages. Otherwise they are private, which is quicker at first touch,
    and the empty file only lets another pod see that the two are on one machine.
    """

    def __init__(self, *, exports: bool) -> None:
        super().__init__()
        self._exports = exports
        label = f"kvrelay-pages-{secrets.token_hex(16)}"
        self._descriptor = os.memfd_create(label)
        weakref.finalize(self, os.close, self._descriptor)
        self.file_name = f"{os.getpid()}:{self._descriptor}:{label}"
        self._offsets: dict[int, int] = {}  # in the file, by each pool's address

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (self._exports and (num_bytes := math.prod(shape) * dtype.itemsize)):
            return super().zeros(shape, dtype)
        offset = mmap.PAGESIZE * math.ceil(os.fstat(self._descriptor).st_size / mmap.PAGESIZE)
        os.ftruncate(self._descriptor, offset + num_bytes)
        pool = torch.frombuffer(mmap.mmap(self._descriptor, num_bytes, offset=offset), dtype=dtype)
        self._offsets[pool.data_ptr()] = offset
        return pool.view(*shape)

    def offset_of(self, view: Tensor) -> int:
        """Where a view of one of its pools starts in the file."""
        pool = view.untyped_storage().data_ptr()
        return self._offsets[pool] + view.data_ptr() - pool


def open_memory(file_name: str) -> BinaryIO:
    """Read-only. Raises OSError unless its owner lives, on this machine, and lets this user in."""
    process, descriptor, label = file_name.split(":")
    # Elsewhere these numbers may stand for any file, so it is opened only once its label has been seen.
    handle = os.open(f"/proc/{int(process)}/fd/{int(descriptor)}", os.O_PATH)
    try:
        path = Path(f"/proc/self/fd/{handle}")
        if path.readlink() != Path(f"/memfd:{label} (deleted)"):
            raise FileNotFoundError(f"process {process} has no {label}")
        return path.open("rb", buffering=0)
    finally:
        os.close(handle)
