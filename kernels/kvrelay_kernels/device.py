"""Where tensors live and kernels run: the CPU, or a GPU with its streams, pinned memory and graphs."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.memory import lazy_zeros


class Device:
    """The CPU, where all work is done by the time that its call returns."""

    is_gpu = False

    def __init__(self) -> None:
        self.name = self.kind = "the CPU"
        self.torch = torch.device("cpu")

    def attach(self) -> None:
        """For a thread, before its first kernel."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def shared(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Unset host memory that kernels can use in place. Keep it until they have run."""
        return torch.empty(shape, dtype=dtype)

    def share(self, memory: NDArray[np.uint8], owner: object) -> None:
        """Let kernels use this host memory in place, for as long as its owner lives."""

    def send(self, values: NDArray[Any]) -> Tensor:
        """A copy on the device, made without waiting."""
        return torch.tensor(values)

    def capture(self, launch: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats these launches, on the same buffers."""
        return launch

    def wait(self) -> None:
        """Until the model's work so far is done."""

    def download(self, gather: Callable[[], Tensor]) -> Callable[[], bytes]:
        """Start to copy a result out, beside the model's work. The function returned waits for it."""
        return lambda: gather().view(torch.uint8).numpy().tobytes()

    def upload(self, data: bytes, scatter: Callable[[Tensor], object]) -> None:
        """Start to hand `scatter` these bytes, beside the model's work."""
        scatter(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def fence(self) -> None:
        """Put the model's work from now on behind the uploads so far."""


class Gpu(Device):
    """The model runs on the default stream, and transfers on a side stream."""

    is_gpu = True

    def __init__(self, index: int) -> None:
        self.torch = torch.device("cuda", index)
        self.attach()
        self.kind = torch.cuda.get_device_name(index)
        self.name = f"GPU {index} ({self.kind})"
        self._model_stream = torch.cuda.default_stream(self.torch)
        # Its few small kernels go ahead of a long forward's.
        self._side_stream = torch.cuda.Stream(self.torch, priority=-1)  # type: ignore[no-untyped-call]
        self._last_upload: torch.cuda.Event | None = None
        self._graph_memory = torch.cuda.graph_pool_handle()

    def attach(self) -> None:
        torch.cuda.set_device(self.torch)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch)

    def shared(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def share(self, memory: NDArray[np.uint8], owner: object) -> None:
        runtime, address = torch.cuda.cudart(), memory.ctypes.data  # type: ignore[no-untyped-call]
        portable_and_mapped = 3
        torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, portable_and_mapped))
        weakref.finalize(owner, runtime.cudaHostUnregister, address).atexit = False

    def send(self, values: NDArray[Any]) -> Tensor:
        # torch lends pinned memory again only once the copies from it have run.
        return torch.tensor(values).pin_memory().to(self.torch, non_blocking=True)

    def capture(self, launch: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # an old graph that is freed meanwhile would spoil the capture
        try:
            with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
                result = launch()
        finally:
            gc.enable()
        # This keeps the graph while the device lives: a memory pool can't be used again once its last graph
        # has gone. At exit it runs before torch closes NCCL, which waits for every graph that captured it.
        weakref.finalize(self, graph.reset)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def wait(self) -> None:
        self._model_stream.synchronize()

    def download(self, gather: Callable[[], Tensor]) -> Callable[[], bytes]:
        """What it reads was written by a step that the host has already waited for."""
        with torch.cuda.stream(self._side_stream):
            data = gather().view(torch.uint8)
            host = self.shared(tuple(data.shape), torch.uint8).copy_(data, non_blocking=True)
        done = self._side_stream.record_event()

        def wait() -> bytes:
            done.synchronize()
            return host.numpy().tobytes()

        return wait

    def upload(self, data: bytes, scatter: Callable[[Tensor], object]) -> None:
        host = self.shared((len(data),), torch.uint8)
        host.numpy()[:] = np.frombuffer(data, np.uint8)
        with torch.cuda.stream(self._side_stream):
            scatter(host.to(self.torch, non_blocking=True))
        self._last_upload = self._side_stream.record_event()

    def fence(self) -> None:
        if self._last_upload:
            self._model_stream.wait_event(self._last_upload)
            self._last_upload = None

    def spare_bytes(self, share: float) -> int:
        """What is free on the card, or what this process has left of its share, if that is less."""
        free, total = torch.cuda.mem_get_info(self.torch)
        return min(free, int(share * total) - torch.cuda.memory_reserved(self.torch))
