"""Gets a family's config and weights from a checkpoint, whether that is a folder or a GGUF file."""

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.config import ModelKeys
from kvrelay_kernels.formats import CHUNK
from pod_engine.models.config import ModelConfig
from pod_engine.models.families import family_of
from pod_engine.models.weights.gguf_names import SHARED_NAMES
from pod_engine.models.weights.gguf_rows import FLOAT_TYPES
from pod_engine.models.weights.gguf_source import GgufWeights
from pod_engine.models.weights.quantized import QuantizedSafetensors
from pod_engine.models.weights.source import WeightFiles


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    family = family_of(checkpoint)
    if not checkpoint.gguf:
        return checkpoint.parse(family.Config)
    try:
        return family.Config.parse(checkpoint.config | family.GGUF.fields(ModelKeys(checkpoint.gguf)))
    except ValueError as error:
        raise SetupError(f"{checkpoint.config_path}: {in_own_words(checkpoint, error)}") from None


def open_weights(checkpoint: Checkpoint, config: ModelConfig, rank: int = 0) -> WeightFiles:
    if not checkpoint.gguf:
        weights = QuantizedSafetensors(checkpoint, rank)
        if config.tie_word_embeddings:
            weights.tie_embedding()
        return weights
    names = {**SHARED_NAMES, **family_of(checkpoint).GGUF.names(config)}
    return GgufWeights(checkpoint, ModelKeys(checkpoint.gguf), names, rank)


def is_quantized(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf:
        return any(each.type not in FLOAT_TYPES for each in checkpoint.gguf.tensors.values())
    return bool(checkpoint.quantization())


def input_unit(checkpoint: Checkpoint) -> int:
    """Its matrices' inputs can be divided among ranks only at multiples of this."""
    if scheme := checkpoint.quantization():
        return scheme.unit
    return CHUNK if is_quantized(checkpoint) else 1


def in_own_words(checkpoint: Checkpoint, error: Exception) -> str:
    """A message that names fields of the config, with the names that the checkpoint has for them."""
    if not checkpoint.gguf:
        return str(error)
    return ModelKeys(checkpoint.gguf).reworded(str(error), family_of(checkpoint).GGUF.keys)
