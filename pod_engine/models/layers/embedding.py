"""A model's two ends: the table of token embeddings, and the head. Ranks divide both by token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext


@dataclass(frozen=True)
class Embedding:
    table: Matrix
    first: int | None  # the token of its first row, if it is a shard
    scale: float

    def __call__(self, ops: Ops, context: ForwardContext) -> Tensor:
        rows = context.all_reduce(ops, ops.embed(self.table, context.batch.token_ids, self.first))
        if self.scale != 1:
            ops.scale(rows, self.scale)
        return rows


def load_embedding_and_head(build: LayerBuilder, scale: float = 1) -> tuple[Embedding, Matrix]:
    tokens = build.ranks.vocabulary(build.config.vocab_size)
    table = build.weight("model.embed_tokens", tokens, build.hidden)
    first = tokens.parts[0].start if build.ranks.num_ranks > 1 else None
    # Some tied checkpoints store the head as well. If it differs, transformers uses it, and so do we.
    is_stored = any(f"lm_head.{name}" in build.weights for name in ("weight", "weight_packed", "qweight"))
    if not build.config.tie_word_embeddings:
        embedding = Embedding(build.table(table), first, scale)
        del table  # before the next tensor of its size is read
        return embedding, build.table(build.weight("lm_head", tokens, build.hidden), is_head=True)
    weight = build.weight("lm_head", tokens, build.hidden) if is_stored else table
    head = build.table(weight, is_head=True)
    is_copy = (
        isinstance(weight, Tensor) and isinstance(table, Tensor) and is_stored and torch.equal(weight, table)
    )
    return Embedding(head if is_copy or not is_stored else build.table(table), first, scale), head
