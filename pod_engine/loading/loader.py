"""Builds a pod's scheduler and runner around its ranks, from a checkpoint and the pod's settings."""

from dataclasses import dataclass

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.report import Identity
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.host_backend import HostBackend
from kvrelay_kernels.lane import Lane
from pod_engine.cache.allocator import Allocator
from pod_engine.cache.pages import Pages
from pod_engine.cache.states import States
from pod_engine.execution.engine_thread import StallLimits
from pod_engine.execution.forward import Forward
from pod_engine.execution.runner import Runner
from pod_engine.loading.rank_loader import LoadedRank, load_rank
from pod_engine.models.attention import group_size
from pod_engine.models.ngram_tables import NgramConfig, describe_tables
from pod_engine.ranks.lockstep import LeadForward
from pod_engine.ranks.slicing import Slice
from pod_engine.ranks.spread import Spread
from pod_engine.scheduler.drafting import Drafting
from pod_engine.scheduler.scheduler import Scheduler

_ALONE = Ranks()


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    scheduler: Scheduler
    runner: Runner
    spread: Spread
    identity: Identity
    vocab_size: int
    max_tokens: int  # in one sequence
    warm_up_rows: int
    stall_limits: StallLimits
    description: str


def load_model(checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks = _ALONE) -> LoadedModel:
    """On rank 0."""
    check_settings(checkpoint, settings)
    return lead(load_rank(checkpoint, settings, ranks), checkpoint, settings, ranks)


def lead(own: LoadedRank, checkpoint: Checkpoint, settings: PodSettings, ranks: Ranks) -> LoadedModel:
    hardware, memory, shape, page_size = (
        own.hardware,
        own.forward.memory,
        own.spread.shape,
        settings.page_size,
    )
    forward: Forward = own.forward
    if own.collectives:
        forward = LeadForward(own.forward, ranks.links, own.collectives)
    lane, num_states = memory.lane if isinstance(memory.lane, Lane) else None, len(memory.states) - 1
    states = States(num_states) if num_states else None
    pages = Pages(Allocator(own.num_pages, page_size), own.table, settings.token_index_mode, states)

    layout = "+".join(
        ["x".join(map(str, shape.dims)), *(str(n) for n in (shape.index_width, own.spread.state_width) if n)]
    )
    table_name, transport = describe_tables(lane.tables) if lane else "none", str(settings.transfer)
    if transport == "nixl":
        transport += (
            " between native pools" if isinstance(hardware.backend, HostBackend) else " between Triton pools"
        )
    notes = [hardware.dtype_name, f"{ranks.count} ranks with " * (ranks.count > 1) + hardware.description]
    notes += [f"{settings.quantize} weights"] * (settings.quantize != "none")
    notes += [f"{own.num_pages} pages of {page_size} tokens"]
    notes += [f"{num_states} states for up to {own.table.num_rows} sequences"] * bool(num_states)
    notes += [f"n-gram table {table_name}"] * bool(lane)
    notes += ["transfers over NIXL"] * (settings.transfer == "nixl")
    drafting = Drafting(settings.draft_tokens, own.row_cost, lane)
    return LoadedModel(
        checkpoint=checkpoint,
        scheduler=Scheduler(pages, drafting, own.forward.builder.max_chunk),
        runner=Runner(forward, hardware.backend, memory),
        spread=own.spread,
        identity=Identity(
            config=checkpoint.config_hash,
            dtype=hardware.dtype_name,
            quantization=settings.quantize,
            page_size=page_size,
            slot_layout=layout,
            ngram_table=table_name,
            weights=own.weights_hash,
            transport=transport,
        ),
        vocab_size=checkpoint.vocab_size,
        max_tokens=own.max_tokens,
        warm_up_rows=min(hardware.warm_up_rows, own.table.num_rows),
        stall_limits=StallLimits.of(on_gpu=memory.device.is_gpu, has_lane=bool(lane)),
        description=", ".join(notes),
    )


def check_settings(checkpoint: Checkpoint, settings: PodSettings) -> None:
    ngrams = NgramConfig.read(checkpoint)
    Slice(checkpoint, 0, settings.tensor_parallel).check()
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
