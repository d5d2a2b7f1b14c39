"""The tables of rotations for rotary position embedding, with the scalings that stretch a context."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.model_config import RopeConfig
from pod_engine.models.config import ModelConfig, UnsupportedError
from pod_engine.models.weights.source import WeightSource


class RotationTables:
    """Each is [positions, 2, pairs] cosines and sines. Layers with equal settings share one."""

    def __init__(self, config: ModelConfig, num_positions: int, device: torch.device) -> None:
        self.num_positions = num_positions
        self._config = config
        self._device = device
        self._tables: dict[tuple[str, int], Tensor] = {}

    def table(self, head_dim: int, rope: RopeConfig, weights: WeightSource) -> Tensor:
        if (key := (repr(rope), head_dim)) not in self._tables:
            frequencies, gain = _frequencies(rope, head_dim, self._config.max_position_embeddings)
            if rope.divisors:
                divisors = weights.take(rope.divisors, len(frequencies))
                if not (divisors > 0).all():
                    raise UnsupportedError(f"a tensor {rope.divisors} with a factor that is not positive")
                frequencies = frequencies / divisors
            self._tables[key] = self._make(frequencies, gain * rope.gain)
        return self._tables[key]

    def identity(self) -> Tensor:
        """For a layer without rope: one pair, which never turns."""
        return self._make(torch.zeros(1), 1)

    def _make(self, frequencies: Tensor, gain: float) -> Tensor:
        # Frequencies and angles are rounded to float32, as they were when the model was trained.
        angles = (torch.arange(self.num_positions)[:, None] * frequencies).numpy().astype(np.float64)
        return (
            torch.from_numpy(gain * np.stack([np.cos(angles), np.sin(angles)], axis=1))
            .float()
            .to(self._device)
        )


def _frequencies(rope: RopeConfig, head_dim: int, max_length: int) -> tuple[Tensor, float]:
    """Of each pair, and the gain of all."""
    share = _needed(rope, "partial_rotary_factor")
    dim = head_dim if rope.rope_type == "proportional" else int(head_dim * share)
    if share > 1 or dim % 2 or not dim:
        raise UnsupportedError(
            f"partial_rotary_factor {share}; it must leave whole pairs of a head of {head_dim}"
        )
    if (theta := _needed(rope, "rope_theta")) <= 1:
        raise UnsupportedError(f"rope_theta {theta}; it must be above 1")
    frequencies = 1 / theta ** (torch.arange(0, dim, 2) / dim)
    match rope.rope_type:
        case "default":
            return frequencies, 1
        case "linear":
            return frequencies / _needed(rope, "factor"), 1
        case "proportional":  # its pairs span the whole head, but only the first share of them turn
            frequencies[int(share * dim // 2) :] = 0
            return frequencies / (rope.factor or 1), 1
        case "llama3":
            return _llama3(rope, frequencies), 1
        case "yarn":
            return _yarn(rope, frequencies, max_length)
        case "longrope":
            return _longrope(rope, dim, max_length)
    raise UnsupportedError(
        f"the rope type {rope.rope_type!r}; it has default, linear, llama3, yarn, longrope and proportional"
    )


def _needed(rope: RopeConfig, field: str) -> Any:
    if (value := getattr(rope, field)) is None:
        raise UnsupportedError(f"{rope.rope_type} rope without {field}")
    return value


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Blend from each frequency itself, at a share of 0, to `factor` times slower, at 1."""
    share = share.clamp(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """Pairs that turned only a few times within the original context are slowed."""
    few, many = _needed(rope, "low_freq_factor"), _needed(rope, "high_freq_factor")
    turns = frequencies * _needed(rope, "original_max_position_embeddings") / math.tau
    share = (many - turns) / (many - few) if many > few else (turns < few).float()
    return _slow_down(frequencies, _needed(rope, "factor"), share)


def _yarn(rope: RopeConfig, frequencies: Tensor, max_length: int) -> tuple[Tensor, float]:
    """The same idea, blended by pair index, with a gain that keeps attention sharp (arXiv 2309.00071)."""
    num_pairs, original = len(frequencies), _needed(rope, "original_max_position_embeddings")
    factor = rope.factor or max_length / original

    def pair_that_turns(times: float) -> float:
        return num_pairs * math.log(original / (times * math.tau), _needed(rope, "rope_theta"))

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * num_pairs - 1)
    share = (torch.arange(num_pairs) - first) / (last - first or 0.001)

    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    is_tuned = rope.mscale and rope.mscale_all_dim
    gain = gain_for(rope.mscale) / gain_for(rope.mscale_all_dim) if is_tuned else gain_for(1)
    return _slow_down(frequencies, factor, share), rope.attention_factor or gain


def _longrope(rope: RopeConfig, dim: int, max_length: int) -> tuple[Tensor, float]:
    """A factor for each pair. The model's context picks the set, since cached keys can't switch sets."""
    original = _needed(rope, "original_max_position_embeddings")
    factors = _needed(rope, field := "long_factor" if max_length > original else "short_factor")
    if len(factors) != dim // 2:
        raise UnsupportedError(
            f"a {field} of {len(factors)} numbers; it needs one for each of {dim // 2} pairs"
        )
    periods = torch.tensor(factors) * _needed(rope, "rope_theta") ** (torch.arange(0, dim, 2) / dim)
    gain = math.sqrt(1 + math.log(max(rope.factor or max_length / original, 1), max(original, 2)))
    return 1 / periods, rope.attention_factor or gain
