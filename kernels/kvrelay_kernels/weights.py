"""The parameters that ops take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvrelay_kernels.formats import QuantFormat
from kvrelay_kernels.fused import Uniform, Weight, parts_of

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Activation:
    """A function of each output of a matrix. A gated matrix gives function(gate) * up.

    gelu is the tanh form. soft_cap is limit * tanh(x / limit). clamped_silu is x * sigmoid(slope * x) with x
    held below the limit; it also holds `up` within the limit, and adds `up_offset` to it.
    """

    function: Literal["identity", "silu", "gelu", "clamped_silu", "soft_cap"]
    limit: float = 0.0
    slope: float = 1.0
    up_offset: float = 0.0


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
    num_groups: int = 1  # for `linear`: it is a stack of so many, each for its own share of a row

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
    """How a row's logits choose its experts. An expert's weight is its `score`."""

    top_k: int
    normalize: bool  # the chosen experts' weights add up to 1, before `scales`
    score: Score = "softmax"
    bias: Tensor | None = None  # [experts] float32, added to the scores only to choose
    scales: Tensor | None = None  # [experts] float32 factors of the weights
    # Experts form equal groups, ranked by the sum of their best two. Only the top groups' can be chosen.
    num_groups: int = 1
    top_groups: int = 1
    table: Tensor | None = None  # [vocabulary, top_k] int32: each token's experts, whatever their scores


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
class LatentRope:
    """It turns the last values of a head. Before that, its first `len(norm)` values have an RMS norm."""

    rotation: Tensor  # as in `Rope`
    norm: Tensor | None = None
    eps: float = 0.0
    interleaved: bool = True  # a pair is two neighbours, or else one value of each half
    backward: bool = False


@dataclass(frozen=True)
class Compressor:
    """Pools a group of tokens' values into one vector, under a softmax over the tokens for each channel.

    A token's values and scores may have two parts. A group then pools its own tokens' second parts together
    with the first parts of the group before.
    """

    bias: Tensor  # [tokens in a group, parts * dim] float32, added to the scores
    dim: int


@dataclass(frozen=True)
class StreamMixing:
    """A row's logits are one to read each stream, one to write each, and then [from, to] to mix them."""

    num_streams: int
    eps: float
    rounds: int  # of Sinkhorn's normalization, the first of which is a softmax over each row


@dataclass(frozen=True)
class AttentionParams:
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int | None = None  # a row sees only so many keys, its own included
    sinks: Tensor | None = None  # [heads] float32: the score of one more key, whose value is zero
    first: int = 0  # the sequence begins at this position. The one row before it, if any, sees only itself


@dataclass(frozen=True)
class Indexer:
    """Sparse attention sees the best `num_groups` groups of `group_size` tokens, and the unfinished one."""

    rope: Rope
    num_groups: int
    group_size: int
    # As in `AttentionParams`. Groups that start at 1 straddle pages, so each key then lies in its last slot.
    first: int = 0

    @property
    def key_slots(self) -> int:
        """How many slots a group's key lies across."""
        return 1 if self.first else self.group_size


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
