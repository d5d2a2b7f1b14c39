"""The few calls of NIXL that a transfer needs."""

import contextlib
import functools
import importlib
import os
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.errors import SetupError

_IDLE_WAIT_US = 1_000_000  # any traffic ends it sooner

Ranges = NDArray[np.uint64]  # each an address, a length and a device's number


@functools.cache
def library() -> Any:
    """Its bindings, because the class around them has its thread spin on a core for as long as it lives."""
    os.environ.setdefault("UCX_LOG_LEVEL", "error")  # or it lists every read that a closed agent drops
    package = f"nixl_cu{(torch.version.cuda or '12').partition('.')[0]}"
    try:
        return importlib.import_module(f"{package}._bindings")
    except ImportError as error:
        raise SetupError(
            f"--transfer nixl needs the package {package.replace('_', '-')} ({error}). "
            "In kvrelay's folder: pip install '.[nixl]'"
        ) from None


class Agent:
    """Knows one rank's pools. Any call may raise NIXL's errors, which have no base class but Exception."""

    def __init__(self, pools: Sequence[Tensor], *, answers: bool) -> None:
        """Over TCP, one that answers reads needs a thread. One that reads works only when it is polled."""
        self._nixl = nixl = library()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = answers, _IDLE_WAIT_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        regions = [
            (pool.data_ptr(), pool.nbytes, pool.device.index or 0, "") for pool in pools if pool.nbytes
        ]
        backend = self._agent.createBackend("UCX", {})
        self._agent.registerMem(nixl.nixlRegDList(self._segment(pools[0].is_cuda), regions), [backend])
        self._on_gpu = pools[0].is_cuda
        self._reads: set[int] = set()

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes) -> str:
        """Return the other agent's name."""
        return str(self._agent.loadRemoteMD(metadata).decode())

    def read(self, name: str, theirs: Ranges, ours: Ranges, *, from_gpu: bool) -> int:
        """Return a handle for `is_done`."""
        lists = self._nixl.nixlXferDList
        ours, theirs = lists(self._segment(self._on_gpu), ours), lists(self._segment(from_gpu), theirs)
        handle: int = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, name, b"", [])
        self._reads.add(handle)
        self._agent.postXferReq(handle, b"")
        return handle

    def is_done(self, handle: int) -> bool:
        """The handle is spent once this is true."""
        if self._agent.getXferStatus(handle) != self._nixl.NIXL_SUCCESS:
            return False
        self._reads.remove(handle)
        self._agent.releaseXferReq(handle)
        return True

    def close(self) -> None:
        """Nothing is written after this. Releasing a read, or forgetting its peer, would not stop it."""
        for handle in self._reads:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(handle)
        self._agent = None

    def _segment(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG
