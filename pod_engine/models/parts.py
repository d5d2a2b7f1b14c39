"""What layers are built from, and what they run against."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Backend, Batch, Ops
from kvrelay_kernels.kv_pool import KVPool
from kvrelay_kernels.lane import Lane
from kvrelay_kernels.weights import Matrix
from pod_engine.models.weights import Weights


@dataclass(frozen=True)
class Memory:
    """All that a forward reads and writes besides its weights."""

    batch: Batch
    pool: KVPool
    states: Tensor  # [states, width] float32; no columns in a model without recurrent state
    lane: Lane | None
    device: Device


class Block(Protocol):
    """Attention, a delta net, an MLP or a mixture of experts."""

    def __call__(self, ops: Ops, x: Tensor, memory: Memory) -> Tensor: ...


class Model(Protocol):
    @property
    def head(self) -> Matrix: ...

    def forward(self, ops: Ops, memory: Memory) -> Tensor:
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
        self.dense_values = 0  # of the weights that every row reads
        self.expert_values = 0.0  # of those that one row reads, and most likely no other in a small batch
        self._backend = backend
        self._quantized = quantized

    def require(self, condition: bool, feature: str) -> None:
        if not condition:
            raise SetupError(f"{self.config.config_path}: kvrelay does not support {feature}")

    def kv_layer(self) -> int:
        self.num_kv_layers += 1
        return self.num_kv_layers - 1

    def state_columns(self, width: int) -> slice:
        start = self.state_width
        self.state_width += -(-width // 16) * 16  # whole cache lines
        return slice(start, start + width)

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
    ) -> tuple[Tensor, Tensor | None]:
        take, names = self.weights.take, {f"{prefix}.{name}": size for name, size in outputs.items()}
        weight = torch.cat(
            [take(f"{name}.weight", size, inputs).to(self.dtype) for name, size in names.items()]
        )
        return weight, torch.cat(
            [take(f"{name}.bias", size) for name, size in names.items()]
        ) if bias else None

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        self.dense_values += weight.numel() * (weight.ndim == 2)
        return self._backend.matrix(weight.to(self.dtype), bias, gated=gated, quantized=self._quantized)

    def chooser(self, weight: Tensor) -> Matrix:
        """A small matrix that picks experts or keys. It is never quantized, which would change its picks."""
        self.dense_values += weight.numel()
        return self._backend.matrix(weight.to(self.dtype))

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = self.config.vocab_size, self.hidden
        table = self.weights.take("model.embed_tokens.weight", *shape)
        embedding = self.matrix(table)
        # Some tied checkpoints store the head as well. If it differs, transformers uses it, and so do we.
        tied = self.config.flag("tie_word_embeddings")
        if tied and "lm_head.weight" not in self.weights:
            return embedding, embedding
        head = self.weights.take("lm_head.weight", *shape)
        if tied and torch.equal(head, table):
            return embedding, embedding
        return embedding, self._backend.matrix(head.to(self.dtype), quantized=self._quantized)
