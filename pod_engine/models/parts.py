"""What layers are built from, and what they run against."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Backend, Batch, Ops
from kvrelay_kernels.kv_pool import KVPool
from kvrelay_kernels.lane import Lane, LaneTap
from kvrelay_kernels.packed import Packed, join
from kvrelay_kernels.weights import IDENTITY, SILU, Matrix
from pod_engine.models.packed_weights import take_packed
from pod_engine.models.weights import Weights

Weight = Tensor | Packed


@dataclass(frozen=True)
class ForwardContext:
    """All that a forward reads and writes besides its weights."""

    batch: Batch
    pool: KVPool
    states: Tensor  # [states, width] float32; no columns in a model without recurrent state
    lane: Lane | LaneTap | None
    device: Device


class Block(Protocol):
    """Attention, a delta net, an MLP or a mixture of experts."""

    def __call__(self, ops: Ops, x: Tensor, context: ForwardContext) -> Tensor: ...


Embedder = Callable[[Ops, ForwardContext], Tensor]


@dataclass(frozen=True)
class Embedding:
    table: Matrix
    first: int | None = None  # the token of its first row, if it is a slice

    def __call__(self, ops: Ops, context: ForwardContext) -> Tensor:
        return ops.embed(self.table, context.batch.token_ids, self.first)


class StateField(NamedTuple):
    """Some columns of a recurrent state: `width` for each key head of a delta net, or else `width` in all."""

    start: int
    width: int
    by_head: bool


class Model(Protocol):
    @property
    def head(self) -> Matrix: ...

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        """[rows, hidden_size], ready for the head."""


class Parts:
    """Turns a checkpoint's tensors into a back end's, and adds up the memory that the layers ask for."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        backend: Backend,
        dtype: torch.dtype,
        rotation: Tensor,
        *,
        quantized: bool = False,
    ) -> None:
        self.config = checkpoint
        self.weights = weights
        self.dtype = dtype
        self.rotation = rotation.to(backend.device.torch)
        self.hidden = checkpoint.size("hidden_size")
        self.eps = checkpoint.number(checkpoint.config, "rms_norm_eps", 1e-6)
        self.num_kv_layers = 0
        self.state_width = 0
        self.state_fields: list[StateField] = []
        self.dense_values = 0  # of the weights that every row reads
        self.expert_values = 0.0  # of those that one row reads, and most likely no other in a small batch
        self._backend = backend
        self._quantized = quantized
        self._scheme = checkpoint.quantization()
        if quantized and self._scheme:
            raise SetupError("--quantize is for unquantized checkpoints, and this one is quantized already")

    def require(self, condition: bool, feature: str) -> None:
        if not condition:
            raise SetupError(f"{self.config.config_path}: kvrelay does not support {feature}")

    def kv_layer(self) -> int:
        self.num_kv_layers += 1
        return self.num_kv_layers - 1

    def state_columns(self, widths: Sequence[int], num_heads: int = 0) -> slice:
        """Fields of these widths, side by side. With `num_heads`, each is so wide for every head."""
        start = end = self.state_width
        for width in filter(None, widths):
            self.state_fields.append(StateField(end, width, by_head=bool(num_heads)))
            end += width * (num_heads or 1)
        self.state_width = -(-end // 16) * 16  # whole cache lines
        return slice(start, end)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(name, *shape).to(self._backend.device.torch, torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Tensor:
        """The hybrid families store a norm's weight as its difference from 1."""
        return self.floats(f"{name}.weight", size) + self.config.is_hybrid

    def conv(self, name: str, width: int, taps: int) -> Tensor:
        return self.floats(f"{name}.weight", width, 1, taps)[:, 0].T.contiguous()

    def linear(
        self, prefix: str, outputs: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """Stack projections that read the same input into one matrix."""
        return self.matrix(*self.stacked(prefix, outputs, inputs, bias=bias), gated=gated)

    def stacked(
        self, prefix: str, outputs: dict[str, int], inputs: int, *, bias: bool = False
    ) -> tuple[Weight, Tensor | None]:
        names = {f"{prefix}.{name}": size for name, size in outputs.items()}
        weight = self.joined({name: self.weight(name, size, inputs) for name, size in names.items()})
        return weight, torch.cat(
            [self.weights.take(f"{name}.bias", size) for name, size in names.items()]
        ) if bias else None

    def weight(self, name: str, outputs: int, inputs: int) -> Weight:
        packed = take_packed(self.weights, self._scheme, name, outputs, inputs) if self._scheme else None
        return (
            self.weights.take(f"{name}.weight", outputs, inputs).to(self.dtype) if packed is None else packed
        )

    def joined(self, weights: dict[str, Weight]) -> Weight:
        """Along the first dimension. They are given by name."""
        self.require_one_packing(weights)
        packed = [each for each in weights.values() if isinstance(each, Packed)]
        return (
            join(packed)
            if packed
            else torch.cat([each for each in weights.values() if isinstance(each, Tensor)])
        )

    def require_one_packing(self, weights: Mapping[str, object]) -> None:
        names = {getattr(each, "packing", None) or "unquantized": name for name, each in weights.items()}
        self.require(len(names) == 1, " beside ".join(f"{kind} {name}" for kind, name in names.items()))

    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        self.dense_values += math.prod(weight.shape) * (len(weight.shape) == 2)
        if isinstance(weight, Packed):
            matrix = self._backend.packed_matrix(weight, bias, gated=gated)
        else:
            matrix = self._backend.matrix(weight.to(self.dtype), bias, gated=gated, quantized=self._quantized)
        return replace(matrix, activation=SILU if gated else IDENTITY)

    def chooser(self, weight: Weight) -> Matrix:
        """A small matrix that picks experts or keys. int8 leaves it alone, or its picks would change."""
        if isinstance(weight, Packed):
            return self.matrix(weight)
        self.dense_values += weight.numel()
        return self._backend.matrix(weight.to(self.dtype))

    def embedding_and_head(self) -> tuple[Embedding, Matrix]:
        shape = self.config.vocab_size, self.hidden
        table = self.weights.take("model.embed_tokens.weight", *shape)
        embedding = Embedding(self.matrix(table))
        # Some tied checkpoints store the head as well. If it differs, transformers uses it, and so do we.
        tied = self.config.flag("tie_word_embeddings")
        if tied and "lm_head.weight" not in self.weights and "lm_head.weight_packed" not in self.weights:
            return embedding, embedding.table
        head = self.weight("lm_head", *shape)
        if isinstance(head, Packed):
            return embedding, self._backend.packed_matrix(head)
        if tied and torch.equal(head, table.to(self.dtype)):
            return embedding, embedding.table
        return embedding, self._backend.matrix(head, quantized=self._quantized)
