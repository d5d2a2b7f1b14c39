"""Builds a pod's model, pools, lane, scheduler and runner from a checkpoint and the pod's settings."""

from dataclasses import dataclass, replace

import torch

from kvrelay_core import machine
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.report import Identity
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.lane import Lane, Table
from pod_engine import budgets
from pod_engine.batch import BatchBuilder, max_decode_rows
from pod_engine.cache.allocator import Allocator
from pod_engine.cache.pages import Pages
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.states import States
from pod_engine.engine_thread import Patience
from pod_engine.forward import HostForward
from pod_engine.hardware import Hardware, choose_hardware
from pod_engine.models.attention import group_size, kv_shape
from pod_engine.models.decoder import Decoder
from pod_engine.models.ngram_tables import NgramConfig, describe_tables, find_tables
from pod_engine.models.parts import Memory, Model, Parts
from pod_engine.models.qwen4_exp import Qwen4Exp
from pod_engine.models.rope import rotation_table
from pod_engine.models.weights import Weights
from pod_engine.runner import Runner
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.scheduler import Scheduler

_MAX_SEQUENCES = 256
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_LANE_SPIN_S = 200e-6


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    scheduler: Scheduler
    runner: Runner
    identity: Identity
    vocab_size: int
    max_tokens: int  # in one sequence
    warm_up_rows: int
    patience: Patience
    description: str


def load_model(checkpoint: Checkpoint, settings: PodSettings) -> LoadedModel:
    _check_settings(checkpoint, settings, NgramConfig.read(checkpoint))
    hardware = choose_hardware(settings, checkpoint)
    try:
        return load_onto(hardware, checkpoint, settings)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"the model does not fit into the free memory of {hardware.backend.device.name}"
        ) from None


def load_onto(hardware: Hardware, checkpoint: Checkpoint, settings: PodSettings) -> LoadedModel:
    backend, page_size, dtype_name = hardware.backend, settings.page_size, hardware.dtype_name
    shape, ngrams = kv_shape(checkpoint, _DTYPES[dtype_name]), NgramConfig.read(checkpoint)
    # A GPU's pool gets the memory that all else leaves, so its size is known last.
    num_pages = 0 if backend.device.is_gpu else budgets.num_host_pages(settings, shape.slot_bytes)
    longest = min(checkpoint.context_length, num_pages * page_size or settings.kv_cache_tokens or 2**31)

    weights = Weights(checkpoint)
    tables = find_tables(ngrams, weights, settings.ngram_table) if ngrams else []
    rotation = rotation_table(checkpoint, shape.head_dim, longest)
    parts = Parts(checkpoint, weights, backend, shape.dtype, rotation, quantized=settings.quantize == "int8")
    model = build_model(parts)
    weights_hash = weights.finish()

    # A running sequence needs two states. The last third is for snapshots, drafts and steps planned ahead.
    num_states = budgets.num_states(settings, 4 * parts.state_width, hardware.spare_gpu_bytes())
    num_sequences = min(_MAX_SEQUENCES, max(1, num_states // 3)) if num_states else _MAX_SEQUENCES
    table, max_chunk = RequestTable(num_sequences, longest, page_size), min(longest, hardware.max_chunk)
    lane = _start_lane(checkpoint, settings, tables, ngrams.eos, table, max_chunk) if ngrams else None
    builder = BatchBuilder(table, max_chunk, lane)
    state_pool = backend.device.zeros((num_states + 1, parts.state_width), torch.float32)
    pool = backend.kv_pool(shape, (num_pages + 1) * page_size)
    memory = Memory(builder.batch, pool, state_pool, lane, backend.device)
    if isinstance(backend, HostBackend):
        runner = Runner(HostForward(model, backend, memory, builder), backend, memory)
    else:
        from pod_engine.device_forward import DeviceForward  # it imports Triton

        forward = DeviceForward(model, backend, memory, builder)
        if backend.device.is_gpu:
            forward.rehearse(max_chunk)
            num_pages = budgets.num_gpu_pages(settings, shape.slot_bytes, hardware.spare_gpu_bytes() or 0)
            forward.memory = replace(memory, pool=backend.kv_pool(shape, (num_pages + 1) * page_size))
            forward.rehearse(min(2, max_chunk))  # the layers of this pool may be aligned otherwise
            forward.capture()
        runner = Runner(forward, backend, forward.memory)
    states = States(num_states) if num_states else None
    pages = Pages(Allocator(num_pages, page_size), table, settings.token_index_mode, states)

    layout = "+".join(
        ["x".join(map(str, shape.dims)), *(str(n) for n in (shape.index_width, parts.state_width) if n)]
    )
    table_name = describe_tables(tables) if tables else "none"
    notes = [dtype_name, hardware.description]
    notes += [f"{settings.quantize} weights"] * (settings.quantize != "none")
    notes += [f"{num_pages} pages of {page_size} tokens"]
    notes += [f"{num_states} states for up to {num_sequences} sequences"] * bool(num_states)
    notes += [f"n-gram table {table_name}"] * bool(tables)
    row_cost = _row_cost(parts, hardware.rows_per_read)
    return LoadedModel(
        checkpoint=checkpoint,
        scheduler=Scheduler(pages, Drafting(settings.draft_tokens, row_cost, lane), max_chunk),
        runner=runner,
        identity=Identity(
            checkpoint.config_hash, dtype_name, settings.quantize, page_size, layout, table_name, weights_hash
        ),
        vocab_size=checkpoint.vocab_size,
        max_tokens=min(longest, num_pages * page_size),
        warm_up_rows=min(hardware.warm_up_rows, num_sequences),
        patience=Patience.of(on_gpu=backend.device.is_gpu, has_lane=bool(lane)),
        description=", ".join(notes),
    )


def build_model(parts: Parts) -> Model:
    activation = parts.config.config.get("hidden_act", "silu")
    parts.require(activation == "silu", f"hidden_act {activation!r}")
    return Qwen4Exp.load(parts) if parts.config.architecture == "qwen4_exp" else Decoder.load(parts)


def _check_settings(checkpoint: Checkpoint, settings: PodSettings, ngrams: NgramConfig | None) -> None:
    if settings.page_size % (group := group_size(checkpoint)):
        raise SetupError(
            f"--page-size must be a multiple of {group}, not {settings.page_size}: "
            f"this model's sparse attention keeps one key for every {group} tokens"
        )
    for flag, value in (
        ("--ngram-table", settings.ngram_table),
        ("--ngram-cache-mib", settings.ngram_cache_mib),
    ):
        if value is not None and not ngrams:
            raise SetupError(f"{flag} is for models with an n-gram table, and this one has none")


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
