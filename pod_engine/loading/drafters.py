"""Checks and loads what --mtp and --draft-model add to a rank."""

from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint, check_mtp_family
from kvrelay_core.draft_model import about_draft_model, locate_draft_model, open_draft_model
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings, Quantize
from kvrelay_kernels.formats import FORMATS
from pod_engine.loading.outline import build_model, outline
from pod_engine.loading.sources import is_quantized, open_weights, read_config
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Model
from pod_engine.models.layers.rope import RotationTables


@dataclass(frozen=True)
class LoadedDrafter:
    model: Model
    vocab_size: int
    description: str
    weights_hash: int = 0  # of this rank's shard, unless the target's hash covers it
    hidden_columns: slice | None = None  # of each recurrent state, if an MTP layer's hidden row is kept there


def check_drafter(checkpoint: Checkpoint, settings: PodSettings) -> None:
    """Before any weights are read."""
    if draft := open_draft_model(locate_draft_model(checkpoint, settings)):
        if settings.draft_quantize not in (None, "none") and is_quantized(draft):
            raise SetupError(
                "--draft-quantize is for unquantized checkpoints, and this one is quantized already"
            )
        with about_draft_model():
            if outline(draft, 0, settings.tensor_parallel).side_input.has_lane:
                raise SetupError(f"{draft.name} has an n-gram table, which only MODEL may have")
    if settings.mtp:
        check_mtp_family(checkpoint)
        config = read_config(checkpoint)
        joins = (
            rf"((model\.)?mtp(\.0)?|model\.layers\.{config.num_hidden_layers})\.(fc|fc_hidden|e?h_proj)\..*"
        )
        if not open_weights(replace(checkpoint, mtp=True), config).names(joins):
            raise SetupError(f"--mtp needs an MTP layer, and the weights of {checkpoint.name} have none")


def outline_drafter(target: LayerBuilder, settings: PodSettings) -> None:
    """Add a draft model's layers to what the outline of the target caches."""
    if draft := open_draft_model(settings):
        with target.cache.for_drafter(own_groups=True):
            outline(draft, target.ranks.rank, target.ranks.num_ranks, target.cache)


def load_drafter(target: LayerBuilder, settings: PodSettings) -> LoadedDrafter | None:
    """Once the target is built. A draft model has its back end, and so its arena."""
    if mtp := target.mtp:
        columns = target.cache.add_state([mtp.hidden_width]) if target.cache.has_lookback else None
        return LoadedDrafter(mtp, target.config.vocab_size, "MTP drafts", hidden_columns=columns)
    if not (draft := open_draft_model(settings)):
        return None
    with about_draft_model(), target.cache.for_drafter(own_groups=True):
        return _load_draft_model(draft, target, _rounding(draft, settings))


def hidden_places(
    drafter: LoadedDrafter, target: LayerBuilder, states: Tensor, num_sequences: int
) -> Tensor | None:
    """Where an MTP layer's hidden rows wait between steps."""
    if not target.mtp:
        return None
    if drafter.hidden_columns:
        return states[:, drafter.hidden_columns]
    return torch.zeros((num_sequences, target.mtp.hidden_width), device=states.device)


def _rounding(draft: Checkpoint, settings: PodSettings) -> Quantize:
    return "none" if is_quantized(draft) else settings.draft_quantize or settings.quantize


def _load_draft_model(draft: Checkpoint, target: LayerBuilder, rounding: Quantize) -> LoadedDrafter:
    rank, backend = target.ranks.rank, target.backend
    sketch = outline(draft, rank, target.ranks.num_ranks)
    weights = open_weights(draft, sketch.config, rank)
    # It runs at every position of the target's context, if less well beyond its own.
    rotations = RotationTables(sketch.config, target.rotations.num_positions, backend.device.torch)
    build = LayerBuilder(
        sketch.config, weights, backend, target.dtype, sketch.ranks, rotations, FORMATS.get(rounding)
    )
    build.cache = target.cache
    model = build_model(draft, build)
    # Its pages depend on these too. Only one rank adds them, so that the ranks' number doesn't matter.
    rest = 0 if rank else xxhash.xxh3_64_intdigest(f"{draft.config_hash} {rounding}".encode())
    description = "a draft model" + f" with {rounding} weights" * (rounding != "none")
    return LoadedDrafter(model, draft.vocab_size, description, weights.finish() + rest)
