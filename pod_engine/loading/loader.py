"""Builds a pod's scheduler and runner around its ranks, from a checkpoint and the pod's settings."""

from dataclasses import dataclass

import torch

from kvrelay_core.checkpoint import Checkpoint, lacks_experts
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.report import Identity
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.native.backend import NativeBackend
from pod_engine.cache.manager import CacheManager
from pod_engine.cache.spec import CacheSpec
from pod_engine.drafting.draft_model import DraftModel
from pod_engine.drafting.model_drafter import DrafterParts, ModelDrafter
from pod_engine.drafting.mtp import Mtp
from pod_engine.execution.engine_thread import StallLimits
from pod_engine.execution.forward import Forward
from pod_engine.execution.runner import Runner
from pod_engine.execution.stores import CacheStore
from pod_engine.loading import budgets
from pod_engine.loading.drafters import check_drafter, outline_drafter
from pod_engine.loading.outline import outline
from pod_engine.loading.rank_loader import LoadedRank, load_rank
from pod_engine.loading.sources import is_quantized
from pod_engine.ranks.lockstep import LeadForward
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.routes import RouteReader
from pod_engine.scheduler.scheduler import Scheduler

_ALONE = Ranks()
# Raise it with any change to the bits that kernels or layers write to a cache. Disk caches then miss.
_ARITHMETIC_REVISION = 1


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    scheduler: Scheduler
    runner: Runner
    stores: list[CacheStore]
    identity: Identity
    vocab_size: int
    max_tokens: int  # in one sequence
    warm_up_rows: int
    stall_limits: StallLimits
    description: str
    shares_cores: bool
    arithmetic: str  # all that the bits of its pages depend on, beside its identity


def load_model(
    checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks = _ALONE, *, exports: bool = True
) -> LoadedModel:
    """On rank 0."""
    check_settings(checkpoint, settings)
    return lead(load_rank(checkpoint, settings, ranks, exports=exports), checkpoint, settings, ranks)


def lead(own: LoadedRank, checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks) -> LoadedModel:
    hardware, context, page_size = own.hardware, own.forward.context, own.pools[0].table.page_size
    forwards: list[Forward] = [
        LeadForward(each, ranks.links, own.collectives, number) if own.collectives else each
        for number, each in enumerate(own.forwards)
    ]
    side_input, num_states, num_sequences = (
        context.side_input,
        len(context.states) - 1,
        own.pools[0].table.num_rows,
    )

    transport = "grpc"  # which is also what `auto` uses with any pod
    if settings.transfer == "nixl":
        transport = (
            f"nixl between {'native' if isinstance(hardware.backend, HostBackend) else 'Triton'} pools"
        )
    notes = [hardware.dtype_name, f"{ranks.count} ranks with " * (ranks.count > 1) + hardware.description]
    notes += [f"{settings.quantize} weights"] * (settings.quantize != "none")
    notes += [f"{settings.kv_cache_dtype} KV cache"] * (settings.kv_cache_dtype != "auto")
    for num_pages, window in dict.fromkeys((pool.num_pages, pool.window) for pool in own.pools):
        notes += [f"{num_pages} pages of {page_size} tokens" + f" for windows of {window}" * bool(window)]
    notes += [f"{num_states} states for up to {num_sequences} sequences"] * bool(num_states)
    notes += [f"n-gram table {side_input.description}"] * bool(side_input.description)
    notes += [own.drafter.description] if own.drafter else []
    notes += ["routed experts"] * settings.return_routed_experts
    notes += ["transfers over NIXL"] * (settings.transfer == "nixl")
    cache = CacheManager(own.pools, settings.token_index_mode, num_states)
    drafting = Drafting(settings.draft_tokens, own.row_cost, side_input.prefetch)
    drafting.model = drafter = _drafter(own, forwards[-1], cache, drafting, checkpoint.vocab_size)
    return LoadedModel(
        checkpoint=checkpoint,
        scheduler=Scheduler(cache, drafting, own.forward.builder.max_chunk, _route_reader(own)),
        runner=Runner(forwards[0], hardware.backend, context, drafter),
        stores=own.stores,
        identity=Identity(
            config=checkpoint.config_hash,
            dtype=hardware.dtype_name,
            quantization=settings.quantize,
            page_size=page_size,
            slot_layout=_slot_layout(own.cache, settings),
            ngram_table=side_input.description or "none",
            weights=own.weights_hash,
            transport=transport,
            return_routed_experts=settings.return_routed_experts,
        ),
        vocab_size=checkpoint.vocab_size,
        max_tokens=own.max_tokens,
        warm_up_rows=min(hardware.warm_up_rows, num_sequences),
        stall_limits=StallLimits.of(on_gpu=context.device.is_gpu, has_lane=bool(side_input.description)),
        description=", ".join(notes),
        shares_cores=hardware.shares_cores,
        arithmetic=_arithmetic(own, ranks),
    )


def check_settings(checkpoint: Checkpoint, settings: PodSettings) -> None:
    """Before any weights are read, or other ranks started."""
    sketch = outline(checkpoint, 0, settings.tensor_parallel)
    if settings.kv_cache_dtype == "int8" and not all(spec.num_heads for spec in sketch.cache.paged):
        raise SetupError(
            "--kv-cache-dtype int8 is for keys and values by head, and this model caches latents"
        )
    if settings.quantize != "none" and is_quantized(checkpoint):
        raise SetupError("--quantize is for unquantized checkpoints, and this one is quantized already")
    if settings.return_routed_experts and not sketch.cache.routes:
        raise lacks_experts(checkpoint)
    sketch.side_input.check(settings)
    check_drafter(checkpoint, settings)
    outline_drafter(sketch, settings)
    budgets.page_size(settings, sketch.cache)


def _drafter(
    own: LoadedRank, forward: Forward, cache: CacheManager, drafting: Drafting, vocab_size: int
) -> ModelDrafter | None:
    if not own.drafter:
        return None
    context, states = own.forward.context, cache.states if own.cache.drafter_has_state else None
    parts = DrafterParts(
        forward, own.hardware.backend, drafting.costs, context.side_input.prefetch, vocab_size, states
    )
    if context.hidden_rows:
        return Mtp(parts, keeps_in_states=bool(own.drafter.hidden_columns))
    return DraftModel(parts, own.drafter.vocab_size, own.forward.builder.max_chunk)


def _arithmetic(own: LoadedRank, ranks: Ranks) -> str:
    backend = own.hardware.backend
    libraries = "" if isinstance(backend, NativeBackend) else f", torch {torch.__version__}"
    kernels = backend.description.replace(backend.device.name, backend.device.kind)
    return f"revision {_ARITHMETIC_REVISION}, {kernels}{libraries}, {ranks.count} ranks"


def _route_reader(own: LoadedRank) -> RouteReader | None:
    """Every rank has the same routes. A GPU copies them out beside the next step, which may be running."""
    spec, group, context = own.cache.routes, own.cache.route_group, own.forward.context
    if spec is None or group is None:
        return None
    pool, device = context.pools[group], context.device
    return RouteReader(
        spec, own.pools[group].table, lambda slots: device.download(lambda: pool.read(slots))()
    )


def _slot_layout(cache: CacheSpec, settings: PodSettings) -> str:
    """It is the same at any number of ranks."""
    sizes: list[object] = []
    for spec, num_layers in cache.paged.items():
        heads = f"{num_layers}x2x{spec.num_heads}x{spec.head_dim}"
        sizes += [heads, spec.entry_width] if spec.num_heads else [f"{num_layers}x{spec.entry_width}"]
    sizes.append(sum(field.width * (field.num_heads or 1) for field in cache.state_fields))
    layout = "+".join(str(size) for size in sizes if size)
    flags = [f"--kv-cache-dtype {settings.kv_cache_dtype}"] * (settings.kv_cache_dtype != "auto")
    flags += ["--mtp"] * settings.mtp + ["--draft-model"] * bool(settings.draft_model)
    return f"{layout} with {' '.join(flags)}" if flags else layout
