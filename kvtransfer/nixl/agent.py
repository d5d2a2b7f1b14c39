"""The few calls of NIXL that a transfer needs."""

import contextlib
import functools
import importlib
import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.errors import SetupError

_IDLE_WAIT_US = 1_000_000  # any traffic ends it sooner
_ENVIRONMENT = threading.Lock()

Ranges = NDArray[np.uint64]  # each an address, a length and a device's number


@functools.cache
def library() -> Any:
    """Its bindings, because the class around them has its thread spin on a core for as long as it lives."""
    os.environ.setdefault("UCX_LOG_LEVEL", "error")  # or it lists every move that a closed agent drops
    package = f"nixl_cu{(torch.version.cuda or '12').partition('.')[0]}"
    try:
        return importlib.import_module(f"{package}._bindings")
    except ImportError as error:
        raise SetupError(
            f"--transfer nixl needs the package {package.replace('_', '-')} ({error}). "
            "In kvrelay's folder: pip install '.[nixl]'"
        ) from None


@contextlib.contextmanager
def _paths(allowed: str | None) -> Iterator[None]:
    """For a back end that is made meanwhile. NIXL's own parameter for this can't take a list."""
    with _ENVIRONMENT:
        usual = os.environ.get("UCX_TLS")
        if allowed:
            os.environ["UCX_TLS"] = allowed
        try:
            yield
        finally:
            if usual is None:
                os.environ.pop("UCX_TLS", None)
            else:
                os.environ["UCX_TLS"] = usual


class Agent:
    """Knows one rank's pools. Any call may raise NIXL's errors, which have no base class but Exception."""

    def __init__(self, pools: Sequence[Tensor], *, has_thread: bool, only_tcp: bool) -> None:
        """With no thread, it works only when it is polled."""
        self._nixl = nixl = library()
        # Where UCX emulates a read or a write, the passive process aborts if the other goes away meanwhile.
        # Only a write into a GPU's memory over TCP can't do without that.
        os.environ["UCX_PROTOS"] = "^get/am/bcopy" + ",put/am/bcopy" * (not pools[0].is_cuda)
        # By default UCX reads through CUDA IPC only if the card has NVLink, even from that same card.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = has_thread, _IDLE_WAIT_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        regions = [
            (pool.data_ptr(), pool.nbytes, pool.device.index or 0, "") for pool in pools if pool.nbytes
        ]
        with _paths(("tcp" + ",cuda_copy" * pools[0].is_cuda) if only_tcp else None):
            backend = self._agent.createBackend("UCX", {})
        self._agent.registerMem(nixl.nixlRegDList(self._segment(pools[0].is_cuda), regions), [backend])
        self._on_gpu = pools[0].is_cuda
        self._handles: set[int] = set()
        self._notices = Counter[bytes]()

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes) -> str:
        """Return the other agent's name."""
        return str(self._agent.loadRemoteMD(metadata).decode())

    def post(
        self, name: str, ours: Ranges, theirs: Ranges, theirs_on_gpu: bool, *, writes: bool, notice: bytes
    ) -> int:
        """Start a read or a write, followed by the notice if there is one. Return a handle for `is_done`."""
        nixl = self._nixl
        handle: int = self._agent.createXferReq(
            nixl.NIXL_WRITE if writes else nixl.NIXL_READ,
            nixl.nixlXferDList(self._segment(self._on_gpu), ours),
            nixl.nixlXferDList(self._segment(theirs_on_gpu), theirs),
            *(name, notice, []),
        )
        self._handles.add(handle)
        self._agent.postXferReq(handle, b"")
        return handle

    def take_notices(self, notice: bytes, count: int) -> bool:
        """If so many have come."""
        for notices in self._agent.getNotifs({}, []).values():
            self._notices.update(notices)
        return self._notices[notice] == count and self._notices.pop(notice) == count

    def is_done(self, handle: int) -> bool:
        """The handle is spent once this is true."""
        if self._agent.getXferStatus(handle) != self._nixl.NIXL_SUCCESS:
            return False
        self._handles.remove(handle)
        self._agent.releaseXferReq(handle)
        return True

    def close(self) -> None:
        """Nothing is written after this. Releasing a handle, or forgetting its peer, would not stop it."""
        for handle in self._handles:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(handle)
        self._agent = None

    def _segment(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG
