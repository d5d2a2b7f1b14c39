"""Chooses a pod's device, kernels and dtype from its settings and from what the machine has."""

import logging
import mmap
import os
import shutil
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvrelay_core import machine
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.arena import Arena, SharedArena
from kvrelay_kernels.device import Device, Gpu
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.native._core import STRIP, CoreLedger, supported_isas
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.shared_memory import SharedMemory

if TYPE_CHECKING:
    from kvrelay_kernels.triton.backend import TritonBackend

_USUAL_GPU_SHARE = 0.9
_OLDEST_GPU = (8, 0)  # the first with bfloat16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    backend: "HostBackend | TritonBackend"
    dtype_name: str
    description: str
    rows_per_read: int = 8  # rows that it computes in the time that it takes to read their weights once
    max_chunk: int = 2**31
    gpu_share: float = 0.0
    shares_cores: bool = False  # it has fewer while another pod works
    warm_up_rows: int = 32
    arena: Arena = field(default_factory=Arena)  # of the back end's packed weights

    def spare_gpu_bytes(self) -> int | None:
        device = self.backend.device
        return device.spare_bytes(self.gpu_share) if isinstance(device, Gpu) else None


def choose_hardware(settings: PodSettings, checkpoint: Checkpoint, rank: int, *, exports: bool) -> Hardware:
    """`exports` says whether other pods will take pages from this one."""
    dtype = _usual_dtype(settings, checkpoint) if settings.dtype == "auto" else settings.dtype
    for_cpu = settings.kernels in ("native", "reference")
    if settings.device == "cuda" and for_cpu:
        raise SetupError(f"--kernels {settings.kernels} runs on the CPU, not on --device cuda")
    for_cpu |= settings.kernels == "auto" and (settings.isa, settings.quantize) != ("auto", "none")
    if settings.device == "cuda" or (settings.device == "auto" and not for_cpu and torch.cuda.is_available()):
        if (problem := _gpu_problem(settings, rank)) is None:
            return _gpu(settings, dtype, rank)
        if settings.device == "cuda":
            raise SetupError(f"--device cuda needs {problem}")
        log.warning("Running on the CPU, because --device cuda needs %s", problem)
    elif (
        settings.quantize != "none"
        and settings.device == settings.kernels == "auto"
        and torch.cuda.is_available()
    ):
        log.info("--quantize runs on the CPU unless --device cuda asks for the GPU")
    if settings.gpu_memory_share is not None:
        raise SetupError(
            "--gpu-memory-share is for a GPU, as is --gpu-memory-utilization, and this pod runs on the CPU"
        )
    if settings.kernels == "triton":
        return _interpreter(settings)

    if settings.kernels == "reference":
        if settings.isa != "auto":
            raise SetupError("--isa is for the native kernels, not for --kernels reference")
        torch.set_num_threads(threads := _num_threads(settings, settings.pod_count))
        backend = ReferenceBackend()
        return Hardware(backend, dtype, _describe(backend, threads))
    return _native(settings, dtype, rank, exports=exports)


def take_gpu(seat: int, num_seats: int, num_gpus: int) -> tuple[int, int]:
    """The GPU of one of a machine's ranks, and how many of them share it."""
    index = seat % num_gpus
    return index, len(range(index, num_seats, num_gpus))


def gpu_hardware(device: Gpu, dtype: str, share: float) -> Hardware:
    backend = _triton_backend(device)
    # Memory for the largest chunk is set aside, and a longer one would be no faster. A row costs a GPU almost
    # nothing, but a step with drafts can't be prepared during the one before.
    return Hardware(backend, dtype, backend.description, rows_per_read=16, max_chunk=8192, gpu_share=share)


def _usual_dtype(settings: PodSettings, checkpoint: Checkpoint) -> str:
    """float32 holds float16 weights exactly, and bfloat16 would not. Rounding to integers loses more."""
    scheme = checkpoint.quantization()
    is_coarse = settings.quantize == "int4" or (scheme and scheme.integers)
    return "bfloat16" if is_coarse or checkpoint.text.dtype == "bfloat16" else "float32"


def _seat(settings: PodSettings, rank: int) -> tuple[int, int]:
    size = settings.tensor_parallel
    return take_gpu(settings.pod_index * size + rank, settings.pod_count * size, torch.cuda.device_count())


def _num_threads(settings: PodSettings, num_pods: int = 1) -> int:
    """Of one rank, if so many pods divide the cores once and for all."""
    return max(1, (settings.threads or machine.num_usable_cores() // num_pods) // settings.tensor_parallel)


def _describe(backend: HostBackend, threads: int) -> str:
    return f"{backend.description}, {threads} thread{'s' * (threads > 1)}"


def _native(settings: PodSettings, dtype: str, rank: int, *, exports: bool) -> Hardware:
    if settings.isa not in ("auto", *supported_isas()):
        raise SetupError(f"this CPU can't run --isa {settings.isa}; it has {', '.join(supported_isas())}")
    torch.set_num_threads(1)  # torch's own workers would spin on the kernels' cores
    arena, ledger, threads = Arena(), None, _num_threads(settings)
    if settings.shared_files:
        cores_file, *weights_files = settings.shared_files
        arena, ledger = SharedArena(weights_files[rank]), _open_ledger(cores_file, settings)
    # Another pod can copy a page only if it is whole tiles.
    shares_pages = settings.transfer == "auto" and not settings.page_size % STRIP
    device = SharedMemory(exports=exports) if shares_pages else Device()
    isa = None if settings.isa == "auto" else settings.isa
    backend = NativeBackend(threads, isa, device=device, arena=arena, ledger=ledger)
    sharing = ", weights and cores in shared memory (memfd, not /dev/shm)" * bool(ledger)
    shares_cores = (
        bool(ledger) and threads * settings.tensor_parallel * settings.pod_count > machine.num_usable_cores()
    )
    return Hardware(
        backend, dtype, _describe(backend, threads) + sharing, arena=arena, shares_cores=shares_cores
    )


def _open_ledger(descriptor: int, settings: PodSettings) -> CoreLedger:
    """A pod's ranks work in lockstep, so they have one entry, and each takes the same part of its share."""
    os.ftruncate(descriptor, settings.pod_count * CoreLedger.ENTRY_BYTES)
    entries = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(settings.pod_count, -1)
    return CoreLedger(entries, settings.pod_index, machine.num_usable_cores() // settings.tensor_parallel)


def _gpu_problem(settings: PodSettings, rank: int) -> str | None:
    if not torch.cuda.is_available():
        why = (
            "torch finds none" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        )
        return f"an NVIDIA GPU, and {why}"
    index, _ = _seat(settings, rank)
    if torch.version.hip or torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        return f"an NVIDIA GPU of compute capability 8.0 or later, not {torch.cuda.get_device_name(index)}"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "gcc or clang and Python's headers, with which Triton builds its launcher"
    return None


def _gpu(settings: PodSettings, dtype: str, rank: int) -> Hardware:
    _refuse_isa(settings)
    if (size := settings.tensor_parallel) > (count := torch.cuda.device_count()):
        raise SetupError(f"--tensor-parallel {size} needs a GPU for each rank, and torch finds {count}")
    share = _USUAL_GPU_SHARE if settings.gpu_memory_share is None else settings.gpu_memory_share
    if not 0 < share <= 1:
        raise SetupError(f"--gpu-memory-share must be above 0 and at most 1, not {share}")
    index, num_sharing = _seat(settings, rank)
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise SetupError("TRITON_INTERPRET is for --device cpu; unset it to use the GPU")
    if (settings.dtype, dtype) == ("auto", "float32"):
        log.warning(
            "This checkpoint runs in float32. --dtype bfloat16 takes half the memory, and is far faster"
        )
    torch.set_num_threads(_num_threads(settings, settings.pod_count))  # for loading
    return gpu_hardware(Gpu(index), dtype, share / num_sharing)


def _interpreter(settings: PodSettings) -> Hardware:
    _refuse_isa(settings)
    if settings.dtype == "bfloat16":
        raise SetupError("on the CPU, --kernels triton runs in an interpreter that needs --dtype float32")
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    backend = _triton_backend(Device())
    if _release("triton") < (3, 7) and _release("numpy") >= (2, 4):
        raise SetupError(
            "Triton 3.6's interpreter, which --kernels triton uses on a CPU, needs NumPy below 2.4"
        )
    return Hardware(backend, "float32", backend.description, warm_up_rows=1)


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, metadata.version(package).split(".")[:2]))


def _refuse_isa(settings: PodSettings) -> None:
    if settings.isa != "auto":
        raise SetupError("--isa is not for the Triton kernels; it needs --device cpu --kernels native")


def _triton_backend(device: Device) -> "TritonBackend":
    try:
        from kvrelay_kernels.triton.backend import TritonBackend
    except ModuleNotFoundError as error:
        raise SetupError(
            f"the Triton kernels need the package {error.name}, which is only for Linux"
        ) from None
    return TritonBackend(device)
