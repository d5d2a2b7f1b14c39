"""Builds one rank's shard of the model, its pools and its forward. A pod's ranks all do so at once."""

import ctypes
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.interface import Backend
from kvrelay_kernels.kv_pool import KVPool, KVShape
from pod_engine.cache.manager import PagedPool
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.spec import CacheSpec
from pod_engine.execution.batch import BatchBuilder, max_decode_rows
from pod_engine.execution.forward import HostForward, JoinLogits, LocalForward
from pod_engine.execution.stores import CacheStore, open_stores
from pod_engine.loading import budgets
from pod_engine.loading.drafters import LoadedDrafter, hidden_places, load_drafter, outline_drafter
from pod_engine.loading.hardware import Hardware, choose_hardware
from pod_engine.loading.outline import build_model, outline
from pod_engine.loading.sources import open_weights
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext, Model
from pod_engine.models.hidden_rows import HiddenRows
from pod_engine.models.layers.rope import RotationTables
from pod_engine.models.side_input import SideInput, StepLimits
from pod_engine.ranks.collectives import Collectives
from pod_engine.ranks.shard_plan import own_heads

_MAX_SEQUENCES = 256
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class LoadedRank:
    hardware: Hardware
    collectives: Collectives | None
    cache: CacheSpec
    pools: list[PagedPool]
    stores: list[CacheStore]
    max_tokens: int  # in one sequence
    row_cost: float
    weights_hash: str  # of all ranks' shards
    drafter: LoadedDrafter | None
    forwards: list[LocalForward]  # the target's, and then the drafter's

    @property
    def forward(self) -> LocalForward:
        return self.forwards[0]


def load_rank(
    checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks, *, exports: bool = True
) -> LoadedRank:
    hardware = choose_hardware(settings, checkpoint, ranks.rank, exports=exports)
    try:
        loaded = load_onto(hardware, checkpoint, settings, ranks)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"the model does not fit into the free memory of {hardware.backend.device.name}; "
            "--tensor-parallel spreads it over several"
        ) from None
    ctypes.CDLL(None).malloc_trim(0)  # or the heap keeps tens of megabytes that only packing needed
    return loaded


def load_onto(hardware: Hardware, checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks) -> LoadedRank:
    backend, dtype = hardware.backend, _DTYPES[hardware.dtype_name]
    checkpoint = replace(checkpoint, mtp=settings.mtp)
    sketch, on_gpu = outline(checkpoint, ranks.rank, ranks.count), backend.device.is_gpu
    outline_drafter(sketch, settings)
    if settings.return_routed_experts:
        sketch.cache.keep_routes()
    settings = replace(settings, page_size=(page_size := budgets.page_size(settings, sketch.cache)))
    shapes = kv_shapes(sketch.cache, dtype, ranks, quantized=settings.kv_cache_dtype == "int8")
    # A CPU's memory holds the pools of all ranks, and a GPU's those of one.
    slot_bytes = [shape.slot_bytes * (1 if on_gpu else ranks.count) for shape in shapes]
    sizes = budgets.PoolSizes(slot_bytes, [spec.window for spec in sketch.cache.paged], page_size)

    def spare_gpu_bytes() -> int | None:
        spare = hardware.spare_gpu_bytes()
        return None if spare is None else min(ranks.gather(spare))

    # A GPU's pools get the memory that all else leaves, so their size is known last.
    num_tokens = ranks.decide(lambda: 0 if on_gpu else budgets.num_host_tokens(settings, sizes))
    longest = min(
        checkpoint.context_length,
        max(page_size, sizes.longest(num_tokens or settings.kv_cache_tokens or 2**31)),
    )

    weights = open_weights(checkpoint, sketch.config, ranks.rank)
    rotations = RotationTables(sketch.config, longest, backend.device.torch)
    build = LayerBuilder(
        sketch.config,
        weights,
        backend,
        dtype,
        sketch.ranks,
        rotations,
        FORMATS.get(settings.quantize),
    )
    model = build_model(checkpoint, build)
    drafter = load_drafter(build, settings)
    if settings.return_routed_experts:
        build.cache.keep_routes()
    build.side_input.locate(weights, settings)
    weights_hash = sum(ranks.gather(weights.finish() + (drafter.weights_hash if drafter else 0))) % 2**64
    if not hardware.arena.finish(weights_hash):
        raise SetupError(
            f"the weights in {checkpoint.path} have changed since the other pods read them; "
            "start kvrelay serve again"
        )
    collectives = Collectives(ranks, backend.device.torch) if ranks.count > 1 else None

    # A running sequence needs two states. The last third is for snapshots, drafts and steps planned ahead.
    spare, state_bytes = spare_gpu_bytes(), ranks.count * 4 * build.cache.state_width
    num_states = ranks.decide(
        lambda: budgets.num_states(settings, state_bytes, spare and ranks.count * spare)
    )
    num_sequences = min(_MAX_SEQUENCES, max(1, num_states // 3)) if num_states else _MAX_SEQUENCES
    tables = [RequestTable(num_sequences, longest, page_size) for _ in shapes]
    max_chunk, decode_rows = min(longest, hardware.max_chunk), max_decode_rows(tables[0])
    build.side_input.start(settings, StepLimits(max_chunk + decode_rows, decode_rows), ranks, backend)
    states = backend.device.zeros((num_states + 1, build.cache.state_width), torch.float32)
    places = hidden_places(drafter, build, states, num_sequences) if drafter else None
    builder = BatchBuilder(tables, max_chunk, build.side_input, replays=places is not None)
    context = ForwardContext(
        builder.batch,
        _kv_pools(backend, shapes, sizes, num_tokens),
        states,
        build.side_input,
        backend.device,
        collectives.all_reduce if collectives else None,
        build.cache.route_group,
        None if places is None else HiddenRows(backend.device, builder.max_rows, places),
    )
    parts = [(model, context, builder)]
    if drafter:
        builder = BatchBuilder(tables, max_chunk, SideInput())
        own_context = replace(context, batch=builder.batch, side_input=SideInput(), route_group=None)
        parts.append((drafter.model, own_context, builder))

    def join(own: Model) -> JoinLogits | None:
        return partial(collectives.join_logits, ranks.gather(own.head.outputs)) if collectives else None

    forwards: list[LocalForward]
    if isinstance(backend, HostBackend):
        forwards = [HostForward(own, backend, ctx, batches, join(own)) for own, ctx, batches in parts]
    else:
        from pod_engine.execution.device_forward import DeviceForward  # it imports Triton

        on_device = [DeviceForward(own, backend, ctx, batches, join(own)) for own, ctx, batches in parts]
        if on_gpu:
            for forward in on_device:
                forward.rehearse(max_chunk)
            num_tokens = budgets.num_gpu_tokens(settings, sizes, spare_gpu_bytes() or 0)
            pools = _kv_pools(backend, shapes, sizes, num_tokens)
            for forward in on_device:
                forward.context = replace(forward.context, pools=pools)
                forward.rehearse(min(2, max_chunk))  # the layers of these pools may be aligned otherwise
                if settings.cuda_graphs == "on":
                    forward.capture()
        forwards = [*on_device]
    may_lag = [group == build.cache.lagging_group for group in range(len(tables))]
    return LoadedRank(
        hardware=hardware,
        forwards=forwards,
        drafter=drafter,
        collectives=collectives,
        cache=build.cache,
        pools=list(map(PagedPool, sizes.num_pages(num_tokens), tables, sizes.windows, may_lag)),
        stores=open_stores(build.cache, forwards[0].context, ranks.rank, ranks.count),
        max_tokens=min(longest, sizes.longest(num_tokens)),
        row_cost=_row_cost(build, hardware.rows_per_read),
        weights_hash=f"{weights_hash:016x}",
    )


def kv_shapes(cache: CacheSpec, dtype: torch.dtype, ranks: Ranks, *, quantized: bool) -> list[KVShape]:
    return [
        KVShape(
            num_layers,
            len(own_heads(spec.num_heads, ranks.rank, ranks.count)),
            spec.head_dim,
            torch.uint8 if spec.holds_bytes else dtype,
            spec.entry_width,
            quantized and bool(spec.num_heads),
        )
        for spec, num_layers in cache.paged.items()
    ]


def _kv_pools(
    backend: Backend, shapes: list[KVShape], sizes: budgets.PoolSizes, num_tokens: int
) -> list[KVPool]:
    """Each has one page more, the hold page."""
    pairs = zip(shapes, sizes.num_pages(num_tokens), strict=True)
    return [backend.kv_pool(shape, (num_pages + 1) * sizes.page_size) for shape, num_pages in pairs]


def _row_cost(build: LayerBuilder, rows_per_read: int) -> float:
    """What one more row adds to a step of one. It shares the dense weights, but reads experts of its own."""
    return (build.dense_values / rows_per_read + build.expert_values) / (
        build.dense_values + build.expert_values
    )
