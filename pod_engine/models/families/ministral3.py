"""Ministral 3: Mistral with YaRN, and with queries that grow with their position."""

import torch

from kvrelay_core.model_config import Positive, RopeConfig, Size
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Model
from pod_engine.models.families import llama, mistral


class Config(mistral.Config):
    num_hidden_layers: Size = 34
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    rope_parameters: RopeConfig = RopeConfig(
        rope_type="yarn",
        rope_theta=1e6,
        factor=16,
        original_max_position_embeddings=16384,
        mscale=1,
        mscale_all_dim=1,
        llama_4_scaling_beta=0.1,
    )


def load(build: LayerBuilder, config: Config) -> Model:
    laps = torch.arange(build.rotations.num_positions) // config.original_length
    gains = 1 + config.rope.llama_4_scaling_beta * laps.double().log1p()
    return mistral.load(build, config, gains.to(build.backend.device.torch, torch.float32))


GGUF = llama.GGUF
