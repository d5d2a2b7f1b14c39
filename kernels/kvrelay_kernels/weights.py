"""The parameters that ops take."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.packed import Packing


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, or a stack of them, in the layout of the back end that made it."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool
    packing: Packing | None = None
    scales: Tensor | None = None  # those of packed weights, unless `data` has them
    row_scales: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix  # both are stacks, with one matrix for each expert
    down: Matrix
    top_k: int
    normalize: bool  # the chosen experts' weights add up to 1


@dataclass(frozen=True)
class Rope:
    """What happens to each query and key head before attention: an optional RMS norm, then a rotation."""

    rotation: Tensor  # [positions, 2, pairs] float32 cosines and sines
    query_norm: Tensor | None = None  # [head_dim] float32
    key_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Indexer:
    """Sparse attention sees the best `num_groups` groups of `group_size` tokens, and the unfinished one."""

    rope: Rope
    num_groups: int
    group_size: int


@dataclass(frozen=True)
class DeltaRule:
    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    forget_scale: Tensor  # [heads] float32
    forget_bias: Tensor  # [heads]
    norm: Tensor  # [value_dim]
    eps: float
    sigmoid_gate: bool  # or else silu
