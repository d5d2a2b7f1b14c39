"""Builds a pod's model, pool, scheduler and runner from a checkpoint and the pod's settings."""

import logging
from dataclasses import dataclass

import torch

from kvrelay_core import machine
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.report import Identity
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.interface import Backend, KVShape
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference import ReferenceBackend
from pod_engine.cache.allocator import Allocator
from pod_engine.cache.pages import Pages
from pod_engine.cache.request_table import RequestTable
from pod_engine.models.llama import LlamaConfig, load_llama
from pod_engine.models.rope import rotation_table
from pod_engine.models.weights import Weights
from pod_engine.runner import Runner
from pod_engine.scheduler.scheduler import Scheduler

_DEFAULT_POOL_TOKENS = 65536
_MAX_SEQUENCES = 256
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    scheduler: Scheduler
    runner: Runner
    identity: Identity
    vocab_size: int
    max_tokens: int  # in one sequence
    description: str


def load_model(checkpoint: Checkpoint, settings: PodSettings) -> LoadedModel:
    config, weights = LlamaConfig.read(checkpoint), Weights(checkpoint)
    dtype_name = _native_dtype(checkpoint) if settings.dtype == "auto" else settings.dtype
    shape = config.kv_shape(_DTYPES[dtype_name])
    num_threads = settings.threads or machine.num_usable_cores()
    backend = _backend(settings, num_threads)

    page_size, num_pages = settings.page_size, _num_pages(settings, shape)
    max_tokens = min(checkpoint.context_length, num_pages * page_size)
    rotation = rotation_table(checkpoint, config.head_dim, max_tokens)
    model = load_llama(config, weights, rotation, backend, shape.dtype)
    weights_hash = weights.finish(harmless_suffixes=["rotary_emb.inv_freq"])

    table = RequestTable(_MAX_SEQUENCES, max_tokens, page_size)
    pool = backend.kv_pool(shape, (num_pages + 1) * page_size)
    layout = "x".join(map(str, shape.dims))
    return LoadedModel(
        scheduler=Scheduler(Pages(Allocator(num_pages, page_size), table, settings.token_index_mode)),
        runner=Runner(model, backend, pool, table),
        identity=Identity(checkpoint.config_hash, dtype_name, "none", page_size, layout, weights_hash),
        vocab_size=config.vocab_size,
        max_tokens=max_tokens,
        description=(
            f"{dtype_name}, {backend.description}, {num_threads} thread{'s' * (num_threads > 1)}, "
            f"{num_pages} pages of {page_size} tokens"
        ),
    )


def _native_dtype(checkpoint: Checkpoint) -> str:
    """float32 holds float16 weights exactly, and bfloat16 would not."""
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return "bfloat16" if stored == "bfloat16" else "float32"


def _backend(settings: PodSettings, num_threads: int) -> Backend:
    if settings.kernels == "reference":
        torch.set_num_threads(num_threads)
        return ReferenceBackend()
    torch.set_num_threads(1)  # torch's own workers would spin on the kernels' cores
    return NativeBackend(num_threads)


def _num_pages(settings: PodSettings, shape: KVShape) -> int:
    fitting = machine.available_memory_bytes() // shape.slot_bytes
    num_tokens = settings.kv_cache_tokens
    if num_tokens is None:
        num_tokens = min(_DEFAULT_POOL_TOKENS, fitting // 3)  # leave room for weights and a second pod
        if num_tokens < _DEFAULT_POOL_TOKENS:
            log.warning("Memory limits the KV pool to %d tokens; --kv-cache-tokens sets it", num_tokens)
    elif num_tokens > fitting:
        raise SetupError(
            f"--kv-cache-tokens {num_tokens} needs {num_tokens * shape.slot_bytes / 2**30:.1f} GiB; "
            f"the available memory holds {fitting} tokens"
        )
    if num_tokens < max(settings.page_size, 2):
        raise SetupError(
            f"a KV pool of {num_tokens} tokens (--kv-cache-tokens) is too small: "
            f"it needs at least 2 tokens and one page of {settings.page_size} (--page-size)"
        )
    return num_tokens // settings.page_size
