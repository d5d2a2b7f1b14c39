"""Builds a checkpoint's model through its family, and can first do so without its weights."""

import torch

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import MAX_RANKS
from kvrelay_kernels.reference.backend import ReferenceBackend
from pod_engine.cache.spec import CacheSpec, KVSpec
from pod_engine.loading.sources import in_own_words, input_unit, read_config
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig, UnsupportedError
from pod_engine.models.context import Model
from pod_engine.models.families import family_of
from pod_engine.models.layers.rope import RotationTables
from pod_engine.models.weights.source import WeightSource
from pod_engine.ranks.shard_plan import MisfitError, ShardPlan


def build_model(checkpoint: Checkpoint, build: LayerBuilder) -> Model:
    build.wants_mtp = checkpoint.mtp
    try:
        model = family_of(checkpoint).load(build, build.config)
    except UnsupportedError as error:
        feature = in_own_words(checkpoint, error)
        raise SetupError(f"{checkpoint.config_path}: kvrelay does not support {feature}") from None
    if not build.cache.paged:  # pages name prefixes even in a model where no layer attends
        build.cache.add_kv(KVSpec(num_heads=1, head_dim=2))
    return model


def outline(
    checkpoint: Checkpoint, rank: int = 0, num_ranks: int = 1, cache: CacheSpec | None = None
) -> LayerBuilder:
    """The builder of a model that has no weights. It takes a moment, and shows what the layers ask for.

    They add to `cache`, if there is one.
    """
    config = read_config(checkpoint)
    try:
        return _outline(checkpoint, config, rank, num_ranks, cache)
    except MisfitError as error:
        sizes = [size for size in range(1, MAX_RANKS + 1) if _divides(checkpoint, config, size)]
        raise SetupError(
            f"--tensor-parallel {num_ranks} does not divide this model's {in_own_words(checkpoint, error)}. "
            f"The sizes that divide the model are {', '.join(map(str, sizes))}"
        ) from None


def _outline(
    checkpoint: Checkpoint, config: ModelConfig, rank: int, num_ranks: int, cache: CacheSpec | None = None
) -> LayerBuilder:
    ranks, backend = ShardPlan(rank, num_ranks, input_unit(checkpoint)), ReferenceBackend()
    rotations = RotationTables(config, 1, backend.device.torch)
    build = LayerBuilder(config, WeightSource(), backend, torch.float32, ranks, rotations)
    build.cache = cache or build.cache
    build_model(checkpoint, build)
    return build


def _divides(checkpoint: Checkpoint, config: ModelConfig, num_ranks: int) -> bool:
    try:
        _outline(checkpoint, config, 0, num_ranks)
    except MisfitError:
        return False
    return True
