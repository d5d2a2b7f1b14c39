"""The parameters that ops take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvrelay_kernels.formats import QuantFormat
from kvrelay_kernels.fused import Uniform, Weight, parts_of


@dataclass(frozen=True)
class Activation:
    """A function of each output of a matrix. A gated matrix gives function(gate) * up.

    gelu is the tanh form. soft_cap is limit * tanh(x / limit). clamped_silu is x * sigmoid(slope * x) with x
    held below the limit; it also holds `up` within the limit, and adds 1 to it.
    """

    function: Literal["identity", "silu", "gelu", "clamped_silu", "soft_cap"]
    limit: float = 0.0
    slope: float = 1.0


IDENTITY, SILU, GELU = Activation("identity"), Activation("silu"), Activation("gelu")


@dataclass(frozen=True)
class MatrixPart:
    """Rows of one format, in the layout of the back end that made them."""

    data: Uniform
    bias: Tensor | None
    rows: int
    format: QuantFormat | None = None  # None for plain floats
    order: Tensor | None = None  # as in `Packed`
    rounds_inputs: bool = False  # to int8, for integer products


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, or a stack of them. A gated one with two parts has its gate in the first."""

    parts: tuple[MatrixPart, ...]
    inputs: int
    outputs: int
    gated: bool
    activation: Activation = IDENTITY

    @classmethod
    def of(
        cls,
        weight: Weight,
        bias: Tensor | None,
        gated: bool,
        make_part: Callable[[Uniform, Tensor | None], MatrixPart],
    ) -> "Matrix":
        sizes = [part.shape[-2] for part in parts_of(weight)]
        biases = [None] * len(sizes) if bias is None else torch.split(bias, sizes, -1)
        parts = tuple(make_part(*pair) for pair in zip(parts_of(weight), biases, strict=True))
        return cls(parts, weight.shape[-1], sum(sizes) // (2 if gated else 1), gated)


@dataclass(frozen=True)
class Routing:
    """How a row's logits choose its experts. An expert's weight is its softmax, or else its sigmoid."""

    top_k: int
    normalize: bool  # the chosen experts' weights add up to 1, before `scales`
    sigmoid: bool = False
    bias: Tensor | None = None  # [experts] float32, added to the sigmoids only to choose
    scales: Tensor | None = None  # [experts] float32 factors of the weights
    # Experts form equal groups, ranked by the sum of their best two. Only the top groups' can be chosen.
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix  # both are stacks, with one matrix for each expert
    down: Matrix
    count: int


@dataclass(frozen=True)
class Rope:
    """Before attention, each head may have an RMS norm, and then queries and keys are rotated."""

    rotation: Tensor  # [positions, 2, pairs] float32 cosines and sines
    query_norm: Tensor | None = None  # [head_dim] float32
    key_norm: Tensor | None = None  # given together with `query_norm`
    eps: float = 0.0
    value_norm: Tensor | None = None
    query_gains: Tensor | None = None  # [positions] float32 factors of the queries


@dataclass(frozen=True)
class AttentionParams:
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int | None = None  # a row sees only so many keys, its own included
    sinks: Tensor | None = None  # [heads] float32: the score of one more key, whose value is zero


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
