"""The pre-norm decoder, which most families are. They differ in their blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, ForwardContext
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    head: Matrix
    blocks: list[tuple[Tensor, Block]]  # each with the weight of the norm before it
    final_norm: Tensor
    eps: float

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        load_layer: Callable[[int, str], tuple[Block, Block]],
        *,
        embedding_scale: float = 1,
        mlp_norm: str = "post_attention_layernorm",
    ) -> "Decoder":
        """`load_layer` takes a layer's index and its tensors' prefix, and gives its two blocks."""
        # The largest tensors come first, so that their temporary copies don't add to a whole model's memory.
        ends = load_embedding_and_head(build, embedding_scale)
        blocks: list[tuple[Tensor, Block]] = []
        for index, prefix in build.layers():
            norms = (build.norm(f"{prefix}.{name}") for name in ("input_layernorm", mlp_norm))
            blocks += zip(norms, load_layer(index, prefix), strict=True)
        return cls(*ends, blocks, build.norm("model.norm"), build.eps)

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        residual, update = self.embedding(ops, context), None
        for norm, block in self.blocks:
            update = block(ops, ops.add_rms_norm(residual, update, norm, self.eps), context)
        return ops.add_rms_norm(residual, update, self.final_norm, self.eps)
