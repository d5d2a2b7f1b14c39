"""What layers are built with: it reads their tensors, hands them to a back end, and notes what they cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvrelay_core.quantization import Quantization
from kvrelay_kernels.interface import Backend
from kvrelay_kernels.packed import Packed, join
from kvrelay_kernels.weights import IDENTITY, Activation, Matrix
from pod_engine.cache.spec import CacheSpec
from pod_engine.models.config import ModelConfig, UnsupportedError
from pod_engine.models.layers.rope import RotationTables
from pod_engine.models.side_input import SideInput
from pod_engine.models.weights.packed import take_packed
from pod_engine.models.weights.shard import Dim, TensorShard
from pod_engine.models.weights.source import Safetensors, WeightSource
from pod_engine.ranks.shard_plan import ShardPlan

Weight = Tensor | Packed


@dataclass
class LayerBuilder:
    """A size that is a `TensorShard` from `ranks` is divided among them. Any other is whole on each."""

    config: ModelConfig
    weights: WeightSource
    backend: Backend
    dtype: torch.dtype
    ranks: ShardPlan
    rotations: RotationTables
    scheme: Quantization | None = None  # of the checkpoint
    rounds_to_int8: bool = False

    side_input: SideInput = field(default_factory=SideInput)
    dense_values: int = 0  # of the weights that every row reads
    expert_values: float = 0.0  # of those that one row reads, and most likely no other in a small batch

    def __post_init__(self) -> None:
        self.cache = CacheSpec(self.ranks.num_ranks)
        self.hidden, self.eps = self.config.hidden_size, self.config.rms_norm_eps

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            raise UnsupportedError(feature)

    def floats(self, name: str, *shape: Dim) -> Tensor:
        return self.weights.take(name, *shape).to(self.backend.device.torch, torch.float32, copy=True)

    def constant(self, size: int, value: float) -> Tensor:
        return torch.full([size], value, dtype=torch.float32, device=self.backend.device.torch)

    def norm(self, name: str, size: int | None = None) -> Tensor:
        return self.floats(f"{name}.weight", size or self.hidden) + self.config.norm_offset

    def conv(self, name: str, width: Dim, taps: int) -> Tensor:
        return self.floats(f"{name}.weight", width, 1, taps)[:, 0].T.contiguous()

    def linear(self, prefix: str, outputs: Mapping[str, Dim], inputs: Dim, *, bias: bool = False) -> Matrix:
        """Stack projections that read the same input into one matrix."""
        return self.matrix(*self.stacked(prefix, outputs, inputs, bias=bias))

    def stacked(
        self, prefix: str, outputs: Mapping[str, Dim], inputs: Dim, *, bias: bool = False
    ) -> tuple[Weight, Tensor | None]:
        names = {f"{prefix}.{name}": size for name, size in outputs.items()}
        weight = self.joined({name: self.weight(name, size, inputs) for name, size in names.items()})
        if not bias:
            return weight, None
        return weight, torch.cat(
            [self.bias(f"{name}.bias", size, inputs=inputs) for name, size in names.items()]
        )

    def weight(self, name: str, outputs: Dim, inputs: Dim) -> Weight:
        if isinstance(inputs, TensorShard):
            self.ranks.check_inputs(inputs)
        if self.scheme and isinstance(self.weights, Safetensors):
            packed = take_packed(self.weights, self.scheme, name, outputs, inputs)
            if packed is not None:
                return packed
        return self.weights.take(f"{name}.weight", outputs, inputs).to(self.dtype)

    def bias(self, name: str, *shape: Dim, inputs: Dim) -> Tensor:
        """Where ranks divide the inputs, their products are added up, so only one of them adds the bias."""
        bias = self.weights.take(name, *shape)
        return bias.zero_() if self.ranks.rank and isinstance(inputs, TensorShard) else bias

    def joined(self, weights: Mapping[str, Weight]) -> Weight:
        """Along the first dimension. They are given by name."""
        self.require_one_packing(weights)
        if packed := [each for each in weights.values() if isinstance(each, Packed)]:
            return join(packed)
        return torch.cat([each for each in weights.values() if isinstance(each, Tensor)])

    def require_one_packing(self, weights: Mapping[str, object]) -> None:
        names = {getattr(each, "packing", None) or "unquantized": name for name, each in weights.items()}
        self.require(len(names) == 1, " beside ".join(f"{kind} {name}" for kind, name in names.items()))

    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gate: Activation | None = None) -> Matrix:
        """With a `gate`, the weight is the gate's rows and then the up rows."""
        self.dense_values += math.prod(weight.shape) * (len(weight.shape) == 2)
        if isinstance(weight, Packed):
            matrix = self.backend.packed_matrix(weight, bias, gated=bool(gate))
        else:
            matrix = self.backend.matrix(
                weight.to(self.dtype), bias, gated=bool(gate), quantized=self.rounds_to_int8
            )
        return replace(matrix, activation=gate or IDENTITY)

    def matrix_of_rows(self, weight: Weight, bias: Tensor | None, rows: Tensor) -> Matrix:
        """For a stored projection that holds several, or holds its rows in another order."""
        return self.matrix(weight[rows], None if bias is None else bias[rows])

    def table(self, weight: Tensor) -> Matrix:
        """A matrix of which a step reads only its tokens' rows."""
        return self.backend.matrix(weight.to(self.dtype), quantized=self.rounds_to_int8)

    def chooser(self, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Matrix:
        """A small matrix that picks experts or keys. int8 leaves it alone, or its picks would change."""
        if isinstance(weight, Packed):
            return self.matrix(weight, bias)
        self.dense_values += weight.numel()
        return self.backend.matrix(weight.to(dtype or self.dtype), bias)
