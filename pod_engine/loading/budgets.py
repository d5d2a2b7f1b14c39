"""Sizes a pod's pools from its settings and from the memory that the machine has left."""

import logging

from kvrelay_core import machine
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings

MIB = 1 << 20
_DEFAULT_POOL_TOKENS = 65536
_DEFAULT_STATE_BYTES = 4096 * MIB
_MAX_STATES = 8192
_GPU_MARGIN_BYTES = 1536 * MIB  # for graphs, transfers and the allocator's waste
_MAX_GPU_TOKENS = 1 << 22  # each cached page also costs the pod and its routers some host memory

log = logging.getLogger(__name__)


def num_host_pages(settings: PodSettings, slot_bytes: int) -> int:
    """Before the weights load."""
    fitting = machine.available_memory_bytes() // slot_bytes
    usual = min(_DEFAULT_POOL_TOKENS, fitting // 3)  # leave room for weights and a second pod
    if settings.kv_cache_tokens is None and usual < _DEFAULT_POOL_TOKENS:
        log.warning("Memory limits the KV pool to %d tokens; --kv-cache-tokens sets it", usual)
    return _num_pages(settings, slot_bytes, usual, fitting, "the available memory")


def num_gpu_pages(settings: PodSettings, slot_bytes: int, spare_bytes: int) -> int:
    """After the largest forward has run, and so has taken its memory."""
    fitting = (spare_bytes - _GPU_MARGIN_BYTES) // slot_bytes - settings.page_size  # less the hold page
    if fitting < settings.page_size:
        raise SetupError(
            "the model leaves no room for a KV pool in this pod's share of the GPU (--gpu-memory-share); "
            "with one GPU, try --prefill-pods 0, and with several, --tensor-parallel"
        )
    return _num_pages(settings, slot_bytes, min(fitting, _MAX_GPU_TOKENS), fitting, "the GPU's spare memory")


def _num_pages(settings: PodSettings, slot_bytes: int, usual: int, fitting: int, memory: str) -> int:
    num_tokens = settings.kv_cache_tokens or usual
    if num_tokens > fitting:
        raise SetupError(
            f"--kv-cache-tokens {num_tokens} needs {num_tokens * slot_bytes / 2**30:.1f} GiB; "
            f"{memory} holds {fitting} tokens"
        )
    if num_tokens < max(settings.page_size, 2):
        raise SetupError(
            f"a KV pool of {num_tokens} tokens (--kv-cache-tokens) is too small: "
            f"it needs at least 2 tokens and one page of {settings.page_size} (--page-size)"
        )
    return num_tokens // settings.page_size


def num_states(settings: PodSettings, state_bytes: int, spare_gpu_bytes: int | None) -> int:
    if not state_bytes:
        if settings.state_cache_mib is not None:
            raise SetupError("--state-cache-mib is for hybrid models, and this one has no recurrent state")
        return 0
    available = machine.available_memory_bytes() if spare_gpu_bytes is None else spare_gpu_bytes
    usual = min(_DEFAULT_STATE_BYTES, available // 6) if spare_gpu_bytes is None else available // 2
    budget = _given("--state-cache-mib", settings.state_cache_mib, max(2 * state_bytes, usual), available)
    if budget < 2 * state_bytes:
        raise SetupError(f"--state-cache-mib must hold two states of {state_bytes / MIB:.1f} MiB each")
    return min(budget // state_bytes, _MAX_STATES)


def row_cache_bytes(settings: PodSettings) -> int:
    return _given("--ngram-cache-mib", settings.ngram_cache_mib, 256 * MIB, machine.available_memory_bytes())


def _given(flag: str, mib: int | None, default_bytes: int, available_bytes: int) -> int:
    if mib is None:
        return default_bytes
    if mib * MIB > available_bytes:
        raise SetupError(f"{flag} {mib} is more than the {available_bytes // MIB} MiB of available memory")
    return mib * MIB
