"""Builds one rank's slice of the model, its pools and its forward. A pod's ranks all do so at once."""

from dataclasses import dataclass, replace

import torch

from kvrelay_core import machine
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks, path_of
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.lane import Lane, LaneTap, Table
from pod_engine.cache.request_table import RequestTable
from pod_engine.execution.batch import BatchBuilder, max_decode_rows
from pod_engine.execution.forward import HostForward, LocalForward
from pod_engine.loading import budgets
from pod_engine.loading.hardware import Hardware, choose_hardware
from pod_engine.models.attention import kv_shape
from pod_engine.models.decoder import Decoder
from pod_engine.models.ngram_tables import NgramConfig, find_tables
from pod_engine.models.parts import ForwardContext, Parts
from pod_engine.models.qwen4_exp import Qwen4Exp
from pod_engine.models.rope import rotation_table
from pod_engine.models.weights import Weights
from pod_engine.ranks.collectives import Collectives
from pod_engine.ranks.slicing import Slice
from pod_engine.ranks.spread import Spread
from pod_engine.ranks.summing import summed

_MAX_SEQUENCES = 256
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_LANE_SPIN_S = 200e-6


@dataclass(frozen=True)
class LoadedRank:
    hardware: Hardware
    forward: LocalForward
    collectives: Collectives | None
    spread: Spread
    table: RequestTable
    num_pages: int
    max_tokens: int  # in one sequence
    row_cost: float
    weights_hash: str  # of all ranks' slices


def load_rank(checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks) -> LoadedRank:
    hardware = choose_hardware(settings, checkpoint, ranks.rank)
    try:
        return load_onto(hardware, checkpoint, settings, ranks)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"the model does not fit into the free memory of {hardware.backend.device.name}; "
            "--tensor-parallel spreads it over several"
        ) from None


def load_onto(hardware: Hardware, checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks) -> LoadedRank:
    backend, page_size, ngrams = hardware.backend, settings.page_size, NgramConfig.read(checkpoint)
    slices = [Slice(checkpoint, rank, ranks.count) for rank in range(ranks.count)]
    own = slices[ranks.rank]
    shape = kv_shape(own.checkpoint, _DTYPES[hardware.dtype_name])
    slot_bytes = ranks.count * shape.slot_bytes  # budgets are the whole pod's

    def spare_gpu_bytes() -> int | None:
        spare = hardware.spare_gpu_bytes()
        return None if spare is None else min(ranks.gather(spare))

    # A GPU's pool gets the memory that all else leaves, so its size is known last.
    num_pages = ranks.decide(
        lambda: 0 if backend.device.is_gpu else budgets.num_host_pages(settings, slot_bytes)
    )
    longest = min(checkpoint.context_length, num_pages * page_size or settings.kv_cache_tokens or 2**31)

    weights = Weights(checkpoint, own.cut, ranks.rank)
    tables = find_tables(ngrams, weights, settings.ngram_table) if ngrams else []
    rotation = rotation_table(checkpoint, shape.head_dim, longest)
    parts = Parts(
        own.checkpoint, weights, backend, shape.dtype, rotation, quantized=settings.quantize == "int8"
    )
    model, collectives = build_model(parts), None
    weights_hash = sum(ranks.gather(weights.finish())) % 2**64
    if ranks.count > 1:
        collectives = Collectives(ranks, backend.device.torch, len(own.vocabulary))
        model = summed(model, own.vocabulary.start, collectives.all_reduce)

    # A running sequence needs two states. The last third is for snapshots, drafts and steps planned ahead.
    spare, state_bytes = spare_gpu_bytes(), ranks.count * 4 * parts.state_width
    num_states = ranks.decide(
        lambda: budgets.num_states(settings, state_bytes, spare and ranks.count * spare)
    )
    num_sequences = min(_MAX_SEQUENCES, max(1, num_states // 3)) if num_states else _MAX_SEQUENCES
    table, max_chunk = RequestTable(num_sequences, longest, page_size), min(longest, hardware.max_chunk)
    lane = None
    if ngrams and not ranks.rank:
        lane = _start_lane(checkpoint, settings, tables, ngrams.eos, table, max_chunk)
    builder = BatchBuilder(table, max_chunk, lane)
    memory = ForwardContext(
        builder.batch,
        backend.kv_pool(shape, (num_pages + 1) * page_size),
        backend.device.zeros((num_states + 1, parts.state_width), torch.float32),
        _share_lane(lane, tables, ranks) if ngrams else None,
        backend.device,
    )
    join = collectives.join_logits if collectives else None
    forward: LocalForward
    if isinstance(backend, HostBackend):
        forward = HostForward(model, backend, memory, builder, join)
    else:
        from pod_engine.execution.device_forward import DeviceForward  # it imports Triton

        forward = DeviceForward(model, backend, memory, builder, join)
        if backend.device.is_gpu:
            forward.rehearse(max_chunk)
            num_pages = budgets.num_gpu_pages(settings, shape.slot_bytes, spare_gpu_bytes() or 0)
            forward.memory = replace(memory, pool=backend.kv_pool(shape, (num_pages + 1) * page_size))
            forward.rehearse(min(2, max_chunk))  # the layers of this pool may be aligned otherwise
            if settings.cuda_graphs == "on":
                forward.capture()
    spread = Spread(
        kv_shape(checkpoint, shape.dtype),
        [each.kv_heads for each in slices],
        [each.state_heads for each in slices],
        parts.state_fields,
    )
    return LoadedRank(
        hardware=hardware,
        forward=forward,
        collectives=collectives,
        spread=spread,
        table=table,
        num_pages=num_pages,
        max_tokens=min(longest, num_pages * page_size),
        row_cost=_row_cost(parts, hardware.rows_per_read),
        weights_hash=f"{weights_hash:016x}",
    )


def build_model(parts: Parts) -> Decoder | Qwen4Exp:
    activation = parts.config.config.get("hidden_act", "silu")
    parts.require(activation == "silu", f"hidden_act {activation!r}")
    return Qwen4Exp.load(parts) if parts.config.architecture == "qwen4_exp" else Decoder.load(parts)


def _share_lane(lane: Lane | None, tables: list[Table], ranks: Ranks) -> Lane | LaneTap:
    """Rank 0 has it, and the others tap it."""
    if lane is None:
        path, layout = ranks.links[0].receive()
        return LaneTap(tables, path, ranks.rank, layout)
    for link in ranks.links:
        link.send([path_of(lane.shared_descriptor()), lane.layout(link.rank)])
    return lane


def _start_lane(
    checkpoint: Checkpoint,
    settings: PodSettings,
    tables: list[Table],
    eos: int,
    table: RequestTable,
    max_chunk: int,
) -> Lane:
    has_spare_core = (settings.threads or machine.num_usable_cores()) < machine.num_usable_cores()
    try:
        return Lane(
            tables,
            eos=eos,
            vocab_size=checkpoint.vocab_size,
            max_tokens=max_chunk + max_decode_rows(table),
            max_sequences=max_decode_rows(table),
            cache_bytes=budgets.row_cache_bytes(settings),
            max_decode_tokens=1 + settings.draft_tokens,
            num_ranks=settings.tensor_parallel,
            spin_s=_LANE_SPIN_S if has_spare_core else 0,
        )
    except ValueError as error:
        raise SetupError(
            f"the n-gram table in {settings.ngram_table or checkpoint.folder}: {error}"
        ) from None


def _row_cost(parts: Parts, rows_per_read: int) -> float:
    """What one more row adds to a step of one. It shares the dense weights, but reads experts of its own."""
    return (parts.dense_values / rows_per_read + parts.expert_values) / (
        parts.dense_values + parts.expert_values
    )
