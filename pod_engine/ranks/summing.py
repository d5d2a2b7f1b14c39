"""Makes one rank's slice of a model give the whole model's results, by adding up what the ranks compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvrelay_kernels.interface import Ops
from pod_engine.models.decoder import Decoder
from pod_engine.models.parts import Block, Embedding
from pod_engine.models.qwen4_exp import HyperConnection, Qwen4Exp

Sum = Callable[[Tensor], None]


@dataclass(frozen=True)
class _Summed:
    """A block or an embedding."""

    part: Callable[..., Tensor]
    all_reduce: Sum

    def __call__(self, ops: Ops, *arguments: Any, **named: Any) -> Tensor:
        ops.collective(out := self.part(ops, *arguments, **named), self.all_reduce)
        return out


def summed(model: Decoder | Qwen4Exp, first_token: int, all_reduce: Sum) -> Decoder | Qwen4Exp:
    """All that lies between blocks is small, and every rank computes it."""
    assert isinstance(model.embedding, Embedding)
    embedding = _Summed(replace(model.embedding, first=first_token), all_reduce)
    if isinstance(model, Decoder):
        blocks: list[tuple[Tensor, Block]] = [
            (norm, _Summed(each, all_reduce)) for norm, each in model.blocks
        ]
        return replace(model, embedding=embedding, blocks=blocks)
    updates = [
        replace(each, block=_Summed(each.block, all_reduce)) if isinstance(each, HyperConnection) else each
        for each in model.updates
    ]
    return replace(model, embedding=embedding, updates=updates)
