"""The pre-norm decoder, which most families are. They differ in their blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import Block, ForwardContext
from pod_engine.models.layers.embedding import Embedding, load_embedding_and_head
from pod_engine.models.layers.mtp import MtpInputs, find_mtp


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

        def load_blocks(index: int, prefix: str) -> list[tuple[Tensor, Block]]:
            norms = (build.norm(f"{prefix}.{name}") for name in ("input_layernorm", mlp_norm))
            return list(zip(norms, load_layer(index, prefix), strict=True))

        blocks = [each for index, prefix in build.layers() for each in load_blocks(index, prefix)]
        model = cls(*ends, blocks, build.norm("model.norm"), build.eps)
        if build.wants_mtp:
            with build.mtp_layer() as index:
                prefix = find_mtp(build)
                inputs = MtpInputs.load(build, prefix, model.embedding)
                join = build.linear(prefix, {"eh_proj": build.hidden}, 2 * build.hidden)
                layer = cls(
                    *ends, load_blocks(index, prefix), build.norm(f"{prefix}.shared_head.norm"), build.eps
                )
                build.mtp = DecoderMtp(inputs, join, layer, model.head, build.hidden)
        return model

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        return self.run_blocks(ops, self.embedding(ops, context), context)

    def run_blocks(self, ops: Ops, residual: Tensor, context: ForwardContext) -> Tensor:
        update = None
        for norm, block in self.blocks:
            update = block(ops, ops.add_rms_norm(residual, update, norm, self.eps), context)
        return context.give_hidden(ops, ops.add_rms_norm(residual, update, self.final_norm, self.eps))


@dataclass(frozen=True)
class DecoderMtp:
    inputs: MtpInputs
    join: Matrix
    layer: Decoder
    head: Matrix
    hidden_width: int

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        joined = ops.linear(ops.join_heads(*self.inputs(ops, context), 1), self.join)
        return self.layer.run_blocks(ops, joined, context)
