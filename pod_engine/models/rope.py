"""The table of rotations for rotary position embedding, with the scalings that stretch a context."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError


def rotation_table(checkpoint: Checkpoint, head_dim: int, num_positions: int) -> Tensor:
    """[positions, 2, pairs] cosines and sines. The hybrid families turn only the first part of a head."""
    rope = checkpoint.rope
    share = checkpoint.number(rope, "partial_rotary_factor")
    dim = int(head_dim * share)
    if share != 1 and (not checkpoint.is_hybrid or dim % 2 or not 0 < dim < head_dim):
        raise SetupError(f"{checkpoint.config_path}: kvrelay does not support partial_rotary_factor {share}")
    # Frequencies and angles are rounded to float32, as they were when the model was trained.
    frequencies = 1 / checkpoint.number(rope, "rope_theta") ** (torch.arange(0, dim, 2) / dim)
    gain = 1.0
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies /= checkpoint.number(rope, "factor")
        case "llama3":
            frequencies = _llama3(checkpoint, rope, frequencies)
        case "yarn":
            frequencies, gain = _yarn(checkpoint, rope, frequencies)
        case other:
            raise SetupError(
                f"{checkpoint.config_path}: rope type {other!r} is not default, linear, llama3 or yarn"
            )
    angles = (torch.arange(num_positions)[:, None] * frequencies).numpy().astype(np.float64)
    return torch.from_numpy(gain * np.stack([np.cos(angles), np.sin(angles)], axis=1)).float()


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Blend from each frequency itself, at a share of 0, to `factor` times slower, at 1."""
    share = share.clamp(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(checkpoint: Checkpoint, rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    """Pairs that turned only a few times within the original context are slowed."""
    few, many = checkpoint.number(rope, "low_freq_factor"), checkpoint.number(rope, "high_freq_factor")
    turns = frequencies * checkpoint.number(rope, "original_max_position_embeddings") / math.tau
    share = (many - turns) / (many - few) if many > few else (turns < few).float()
    return _slow_down(frequencies, checkpoint.number(rope, "factor"), share)


def _yarn(checkpoint: Checkpoint, rope: dict[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """The same idea, blended by pair index, with a gain that keeps attention sharp (arXiv 2309.00071)."""
    num_pairs, original = len(frequencies), checkpoint.number(rope, "original_max_position_embeddings")
    factor = checkpoint.number(rope, "factor", checkpoint.size("max_position_embeddings") / original)

    def pair_that_turns(times: float) -> float:
        return num_pairs * math.log(original / (times * math.tau), rope["rope_theta"])

    first = pair_that_turns(checkpoint.number(rope, "beta_fast", 32))
    last = pair_that_turns(checkpoint.number(rope, "beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * num_pairs - 1)
    share = (torch.arange(num_pairs) - first) / (last - first or 0.001)

    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    gain = gain_for(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = gain_for(checkpoint.number(rope, "mscale")) / gain_for(
            checkpoint.number(rope, "mscale_all_dim")
        )
    return _slow_down(frequencies, factor, share), checkpoint.number(rope, "attention_factor", gain)
