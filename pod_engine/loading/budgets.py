"""Sizes a pod's pools from its settings and from the memory that the machine has left."""

import bisect
import logging
import math
import operator
from dataclasses import dataclass

from kvrelay_core import machine
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings
from pod_engine.cache.spec import CacheSpec
from pod_engine.cache.window import min_sliding_pages

MIB = 1 << 20
_DEFAULT_POOL_TOKENS = 65536
_SLIDING_CHUNK_TOKENS = 4096  # in a window's pool, beside 16 windows
_DEFAULT_STATE_BYTES = 4096 * MIB
_MAX_STATES = 8192
_GPU_MARGIN_BYTES = 1536 * MIB  # for graphs, transfers and the allocator's waste
_MAX_GPU_TOKENS = 1 << 22  # each cached page also costs the pod and its routers some host memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolSizes:
    """How the pools of the paged cache groups follow from one number of tokens, as in --kv-cache-tokens."""

    slot_bytes: list[int]  # by group
    windows: list[int | None]
    page_size: int

    def num_pages(self, num_tokens: int) -> list[int]:
        return [own // self.page_size for own in self._num_slots(num_tokens)]

    def num_bytes(self, num_tokens: int) -> int:
        return sum(map(operator.mul, self._num_slots(num_tokens), self.slot_bytes))

    def fitting(self, num_bytes: int) -> int:
        return bisect.bisect_right(range(1, 2**48), num_bytes, key=self.num_bytes)

    def longest(self, num_tokens: int) -> int:
        """The longest sequence that the pools hold."""
        return min(
            2**31 if window and pages >= min_sliding_pages(window, self.page_size) else pages * self.page_size
            for window, pages in zip(self.windows, self.num_pages(num_tokens), strict=True)
        )

    def holding(self, length: int) -> int:
        """The fewest tokens with which the pools hold a sequence of this length."""
        return bisect.bisect_left(range(2**48), length, key=self.longest)

    def _num_slots(self, num_tokens: int) -> list[int]:
        """Beside layers that keep every token, those with a window need fewer, since long sequences slide."""
        if all(self.windows):
            return [num_tokens] * len(self.windows)
        return [
            min(num_tokens, max(num_tokens // 4, 16 * window + _SLIDING_CHUNK_TOKENS))
            if window
            else num_tokens
            for window in self.windows
        ]


def page_size(settings: PodSettings, cache: CacheSpec) -> int:
    """A page holds whole entries. The default grows until it does."""
    unit = math.lcm(*(spec.entry_tokens for spec in cache.paged))
    if settings.page_size % unit and settings.page_size != PodSettings.page_size:
        raise SetupError(
            f"--page-size must be a multiple of {unit}, not {settings.page_size}: "
            f"this model's attention keeps one key for every {unit} tokens"
        )
    return math.lcm(settings.page_size, unit)


def num_host_tokens(settings: PodSettings, sizes: PoolSizes) -> int:
    """Before the weights load."""
    available = machine.available_memory_bytes()
    # Two thirds are left for the weights and a second pod's pool.
    usual = min(_DEFAULT_POOL_TOKENS, sizes.fitting(available // 3))
    num_tokens = _num_tokens(settings, sizes, usual, sizes.fitting(available), "the available memory")
    if settings.kv_cache_tokens is None and num_tokens < _DEFAULT_POOL_TOKENS:
        log.warning("Memory limits the KV pool to %d tokens; --kv-cache-tokens sets it", num_tokens)
    return num_tokens


def num_gpu_tokens(settings: PodSettings, sizes: PoolSizes, spare_bytes: int) -> int:
    """After the largest forward has run, and so has taken its memory."""
    hold_page_bytes = sizes.num_bytes(settings.page_size)
    fitting = sizes.fitting(spare_bytes - _GPU_MARGIN_BYTES - hold_page_bytes)
    if fitting < settings.page_size:
        raise SetupError(
            "the model leaves no room for a KV pool in this pod's share of the GPU (--gpu-memory-share); "
            "with one GPU, try --prefill-pods 0, and with several, --tensor-parallel"
        )
    return _num_tokens(settings, sizes, min(fitting, _MAX_GPU_TOKENS), fitting, "the GPU's spare memory")


def _num_tokens(settings: PodSettings, sizes: PoolSizes, usual: int, fitting: int, memory: str) -> int:
    needed = sizes.holding(settings.max_model_len or 0)
    num_tokens = settings.kv_cache_tokens or max(usual, needed)
    if needed > min(num_tokens, fitting):
        limit = f"{memory} holds {fitting}" if needed > fitting else f"--kv-cache-tokens is {num_tokens}"
        raise SetupError(
            f"--max-model-len {settings.max_model_len} needs a KV pool of {needed} tokens, but {limit}"
        )
    if num_tokens > fitting:
        raise SetupError(
            f"--kv-cache-tokens {num_tokens} needs {sizes.num_bytes(num_tokens) / 2**30:.1f} GiB; "
            f"{memory} holds {fitting} tokens"
        )
    if num_tokens < max(settings.page_size, 2):
        raise SetupError(
            f"a KV pool of {num_tokens} tokens (--kv-cache-tokens) is too small: "
            f"it needs at least 2 tokens and one page of {settings.page_size} (--page-size)"
        )
    return num_tokens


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
