"""Sizes a pod's pools from its settings and from the memory that the machine has left."""

import logging

from kvrelay_core import machine
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings

MIB = 1 << 20
_DEFAULT_POOL_TOKENS = 65536
_DEFAULT_STATE_BYTES = 4096 * MIB
_MAX_STATES = 8192

log = logging.getLogger(__name__)


def num_pages(settings: PodSettings, slot_bytes: int) -> int:
    fitting = machine.available_memory_bytes() // slot_bytes
    num_tokens = settings.kv_cache_tokens
    if num_tokens is None:
        num_tokens = min(_DEFAULT_POOL_TOKENS, fitting // 3)  # leave room for weights and a second pod
        if num_tokens < _DEFAULT_POOL_TOKENS:
            log.warning("Memory limits the KV pool to %d tokens; --kv-cache-tokens sets it", num_tokens)
    elif num_tokens > fitting:
        raise SetupError(
            f"--kv-cache-tokens {num_tokens} needs {num_tokens * slot_bytes / 2**30:.1f} GiB; "
            f"the available memory holds {fitting} tokens"
        )
    if num_tokens < max(settings.page_size, 2):
        raise SetupError(
            f"a KV pool of {num_tokens} tokens (--kv-cache-tokens) is too small: "
            f"it needs at least 2 tokens and one page of {settings.page_size} (--page-size)"
        )
    return num_tokens // settings.page_size


def num_states(settings: PodSettings, state_bytes: int) -> int:
    if not state_bytes:
        if settings.state_cache_mib is not None:
            raise SetupError("--state-cache-mib is for hybrid models, and this one has no recurrent state")
        return 0
    usual = max(2 * state_bytes, min(_DEFAULT_STATE_BYTES, machine.available_memory_bytes() // 6))
    budget = _given("--state-cache-mib", settings.state_cache_mib, usual)
    if budget < 2 * state_bytes:
        raise SetupError(f"--state-cache-mib must hold two states of {state_bytes / MIB:.1f} MiB each")
    return min(budget // state_bytes, _MAX_STATES)


def row_cache_bytes(settings: PodSettings) -> int:
    return _given("--ngram-cache-mib", settings.ngram_cache_mib, 256 * MIB)


def _given(flag: str, mib: int | None, default_bytes: int) -> int:
    if mib is None:
        return default_bytes
    if mib > (available := machine.available_memory_bytes() // MIB):
        raise SetupError(f"{flag} {mib} is more than the {available} MiB of available memory")
    return mib * MIB
