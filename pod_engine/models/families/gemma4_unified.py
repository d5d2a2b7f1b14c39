"""Gemma 4 12B: Gemma 4 with neither experts nor per-layer embeddings."""

from kvrelay_core.model_config import Count, Size
from pod_engine.models.families import gemma4


class Config(gemma4.Config):
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: Count = 0


load = gemma4.load
