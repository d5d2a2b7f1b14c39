"""Several residual streams in place of one. They are whole on every rank."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_core.model_config import Section, Size
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, ForwardContext


class StreamsConfig(Section):
    hc_count: Size = 4
    hc_lowrank: Size = 320


@dataclass(frozen=True)
class StreamNorm:
    weight: Tensor
    eps: float
    num_streams: int

    @classmethod
    def load(cls, build: LayerBuilder, name: str, num_streams: int) -> "StreamNorm":
        return cls(build.norm(name, num_streams * build.hidden), build.eps, num_streams)

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        return ops.add_rms_norm(streams, None, self.weight, self.eps, self.num_streams)


@dataclass(frozen=True)
class StreamReader:
    """Blends the streams into one input, with gates that it computes from all of them."""

    norm: StreamNorm
    down: Matrix
    up: Matrix

    @classmethod
    def load(cls, build: LayerBuilder, prefix: str, config: StreamsConfig) -> "StreamReader":
        norm, rank = StreamNorm.load(build, f"{prefix}.hc_norm", config.hc_count), config.hc_lowrank
        down = build.linear(prefix, {"input_mix_weight_down": rank}, len(norm.weight))
        return cls(norm, down, build.linear(prefix, {"input_mix_weight_up": len(norm.weight)}, rank))

    def __call__(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the blend, and the normalized streams."""
        normed, count = self.norm(ops, streams), self.norm.num_streams
        logits = ops.linear(ops.silu(ops.linear(normed, self.down), 1 / count), self.up)
        return ops.gate(normed, logits, count), normed


@dataclass(frozen=True)
class HyperConnection:
    """Runs a block on a blend of the streams, and adds a share of its output to each."""

    reader: StreamReader
    block: Block
    shares: Matrix

    @classmethod
    def load(cls, build: LayerBuilder, prefix: str, config: StreamsConfig, block: Block) -> "HyperConnection":
        reader = StreamReader.load(build, prefix, config)
        outputs = {"block_inject_weight": reader.norm.num_streams}
        return cls(reader, block, build.linear(prefix, outputs, len(reader.norm.weight)))

    def __call__(self, ops: Ops, streams: Tensor, context: ForwardContext) -> None:
        x, normed = self.reader(ops, streams)
        update, logits = self.block(ops, x, context), ops.linear(normed, self.shares)
        ops.inject(streams, update, logits, scale=1 / self.shares.outputs, gain=2)
