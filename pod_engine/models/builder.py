"""What layers are built with: it reads their tensors, hands them to a back end, and notes what they cache."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvrelay_core.model_config import RopeConfig
from kvrelay_kernels.formats import FORMATS, QuantFormat
from kvrelay_kernels.fused import Weight, join_rows, parts_of
from kvrelay_kernels.interface import Backend
from kvrelay_kernels.rounding import round_weight
from kvrelay_kernels.weights import IDENTITY, Activation, Matrix
from pod_engine.cache.spec import CacheSpec
from pod_engine.models.config import ModelConfig, UnsupportedError
from pod_engine.models.context import MtpLayer
from pod_engine.models.layers.rope import RotationTables
from pod_engine.models.side_input import SideInput
from pod_engine.models.weights.shard import Dim, TensorShard
from pod_engine.models.weights.source import WeightSource
from pod_engine.ranks.shard_plan import ShardPlan


@dataclass
class LayerBuilder:
    """A size that is a `TensorShard` from `ranks` is divided among them. Any other is whole on each."""

    config: ModelConfig
    weights: WeightSource
    backend: Backend
    dtype: torch.dtype
    ranks: ShardPlan
    rotations: RotationTables
    rounding: QuantFormat | None = None  # what --quantize makes of plain weights

    side_input: SideInput = field(default_factory=SideInput)
    wants_mtp: bool = False
    mtp: MtpLayer | None = None  # which its family then sets
    layer_index: int = 0
    first_position: int = 0  # of the sequences that the layer sees
    dense_values: int = 0  # of the weights that every row reads
    expert_values: float = 0.0  # of those that one row reads, and most likely no other in a small batch

    def __post_init__(self) -> None:
        self.cache = CacheSpec(self.ranks.num_ranks)
        self.hidden, self.eps = self.config.hidden_size, self.config.rms_norm_eps

    def layers(self) -> Iterator[tuple[int, str]]:
        """Each layer's index and its tensors' prefix. What is built meanwhile belongs to that layer."""
        for index in range(self.config.num_hidden_layers):
            self.layer_index = index
            yield index, f"model.layers.{index}"

    @contextlib.contextmanager
    def mtp_layer(self) -> Iterator[int]:
        """The index after the last layer's. Position 0 has no token before it, so this layer starts at 1."""
        costs = self.dense_values, self.expert_values  # which are those of the target's step
        self.layer_index, self.first_position = self.config.num_hidden_layers, 1
        with self.cache.for_drafter(own_groups=False):
            yield self.layer_index
        self.dense_values, self.expert_values = costs
        self.first_position = 0

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            raise UnsupportedError(feature)

    def floats(self, name: str, *shape: Dim) -> Tensor:
        return self.weights.take(name, *shape).to(self.backend.device.torch, torch.float32, copy=True)

    def indexes(self, name: str, *shape: Dim, below: int) -> Tensor:
        stored = self.weights.take(name, *shape, dtypes=("I64", "I32"))
        is_sound = stored.is_meta or ((stored >= 0) & (stored < below)).all()
        self.require(is_sound, f"a tensor {name} with a number that is not from 0 to {below - 1}")
        return stored.to(self.backend.device.torch, torch.int32, copy=True)

    def constant(self, size: int, value: float) -> Tensor:
        return torch.full([size], value, dtype=torch.float32, device=self.backend.device.torch)

    def norm(self, name: str, size: int | None = None) -> Tensor:
        return self.floats(f"{name}.weight", size or self.hidden) + self.config.norm_offset

    def rotation(self, head_dim: int, rope: RopeConfig | None = None) -> Tensor:
        """By default for the config's own rope."""
        return self.rotations.table(head_dim, rope or self.config.rope, self.weights)

    def conv(self, name: str, width: Dim, taps: int) -> Tensor:
        return self.floats(f"{name}.weight", width, 1, taps)[:, 0].T.contiguous()

    def linear(self, prefix: str, outputs: Mapping[str, Dim], inputs: Dim, *, bias: bool = False) -> Matrix:
        """Stack projections that read the same input into one matrix."""
        return self.matrix(*self.stacked(prefix, outputs, inputs, bias=bias))

    def stacked(
        self, prefix: str, outputs: Mapping[str, Dim], inputs: Dim, *, bias: bool = False
    ) -> tuple[Weight, Tensor | None]:
        names = {f"{prefix}.{name}": size for name, size in outputs.items()}
        weight = join_rows([self.weight(name, size, inputs) for name, size in names.items()])
        if not bias:
            return weight, None
        return weight, torch.cat(
            [self.bias(f"{name}.bias", size, inputs=inputs) for name, size in names.items()]
        )

    def weight(self, name: str, outputs: Dim, inputs: Dim) -> Weight:
        if isinstance(inputs, TensorShard):
            self.ranks.check_inputs(inputs)
        return self.weights.matrix(name, outputs, inputs)

    def stacks(self, prefix: str, count: int, outputs: Mapping[str, Dim], inputs: Dim) -> Weight:
        """Joins projections that read the same input, each stored as one stack for all experts."""
        return join_rows(
            [
                self.weights.stack(f"{prefix}.{name}.weight", count, size, inputs)
                for name, size in outputs.items()
            ]
        )

    def bias(self, name: str, *shape: Dim, inputs: Dim) -> Tensor:
        """Where ranks divide the inputs, their products are added up, so only one of them adds the bias."""
        bias = self.weights.take(name, *shape)
        return bias.zero_() if self.ranks.rank and isinstance(inputs, TensorShard) else bias

    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gate: Activation | None = None) -> Matrix:
        """With a `gate`, the weight is the gate's rows and then the up rows."""
        self.dense_values += math.prod(weight.shape) * (len(weight.shape) == 2)
        matrix = self._hand_over(weight, bias, self.rounding, gated=bool(gate))
        return replace(matrix, activation=gate or IDENTITY)

    def matrix_of_rows(self, weight: Weight, bias: Tensor | None, rows: Tensor) -> Matrix:
        """For a stored projection that holds several, or holds its rows in another order."""
        return self.matrix(weight[rows], None if bias is None else bias[rows])

    def grouped(self, weight: Weight) -> Matrix:
        """From a stack, in which each matrix maps its own share of a row."""
        if len(weight) == 1:
            return self.matrix(join_rows([part[0] for part in parts_of(weight)]))
        self.dense_values += math.prod(weight.shape)
        return replace(self.matrix(weight), num_groups=len(weight))

    def table(self, weight: Weight, *, is_head: bool = False) -> Matrix:
        """A matrix with a row for each token. --quantize keeps 8 bits of it: 4 would cost most here."""
        self.dense_values += math.prod(weight.shape) * is_head
        return self._hand_over(weight, None, self.rounding and FORMATS["int8"])

    def chooser(self, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Matrix:
        """A small matrix that picks experts or keys. Nothing of it is rounded, or its picks would change."""
        self.dense_values += math.prod(weight.shape)
        own = self.weights.for_product(weight, dtype or self.dtype) if isinstance(weight, Tensor) else weight
        return self.backend.matrix(own, bias, exact=True)

    def _hand_over(
        self, weight: Weight, bias: Tensor | None, rounding: QuantFormat | None, *, gated: bool = False
    ) -> Matrix:
        def prepare(plain: Tensor) -> Weight:
            return round_weight(plain, rounding) if rounding else self.weights.for_product(plain, self.dtype)

        parts = [prepare(part) if isinstance(part, Tensor) else part for part in parts_of(weight)]
        exact = self.dtype == torch.float32 and not self.rounding
        return self.backend.matrix(join_rows(parts), bias, gated=gated, exact=exact)
