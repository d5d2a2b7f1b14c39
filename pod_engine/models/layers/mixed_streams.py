"""Manifold-constrained hyper-connections: residual streams that each block mixes. Whole on every rank."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.model_config import Positive, Section, Size
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix, StreamMixing
from pod_engine.models.builder import LayerBuilder


class MixingConfig(Section):
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6


@dataclass(frozen=True)
class StreamMixer:
    """From all streams it computes the logits of `StreamMixing`, and with them blends a block's input."""

    mixing: StreamMixing
    logits: Matrix
    ones: Tensor  # the streams' norm has no weight
    norm: Tensor  # of the blend
    eps: float

    @classmethod
    def load(
        cls, build: LayerBuilder, stem: str, norm: str, config: MixingConfig, *, writes: bool = True
    ) -> "StreamMixer":
        """Its tensors' names begin with `stem`. One that only reads has only those logits."""
        count = config.hc_mult
        sizes, width = [count, count, count * count] if writes else [count], count * build.hidden
        scales = build.weights.take(f"{stem}scale", len(sizes)).float()
        factors = torch.cat([scales[part].expand(size) for part, size in enumerate(sizes)])
        weight = build.weights.take(f"{stem}fn", sum(sizes), width) * factors[:, None]
        logits = build.chooser(weight, build.weights.take(f"{stem}base", sum(sizes)), torch.float32)
        mixing = StreamMixing(count, config.hc_eps, config.hc_sinkhorn_iters)
        return cls(mixing, logits, build.constant(width, 1), build.norm(norm), build.eps)

    def read(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normed blend, and the logits."""
        logits = ops.linear(ops.add_rms_norm(streams, None, self.ones, self.eps), self.logits)
        blend = ops.read_streams(streams, logits, self.mixing)
        return ops.add_rms_norm(blend, None, self.norm, self.eps), logits
