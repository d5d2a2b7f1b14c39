"""How an MTP layer joins each token's embedding to the hidden row before it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels import fused
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.embedding import Embedding

StreamLayer = Callable[[Ops, Tensor, ForwardContext], Tensor]  # from streams to rows for the head

# From Qwen's names to DeepSeek's, within the layer after the last. llama.cpp's converter does the same.
_QWEN_NAMES = {
    r"layers\.0": "",
    "fc": "eh_proj.",
    "fc_embedding": "e_proj.",
    "fc_hidden": "h_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
    "hyper_connection_mixer": "hyper_connection_mixer.",
}
# Further MTP layers, and copies of the model's embedding and head.
_UNUSED = r"(model\.)?mtp\..*|{prefix}\.(embed_tokens|shared_head\.head|emb|head)\..*"


def find_mtp(build: LayerBuilder) -> str:
    """Return the prefix that its tensors then have."""
    prefix = f"model.layers.{build.config.num_hidden_layers}"
    renames = {rf"^(model\.)?mtp\.{old}\.": f"{prefix}.{new}" for old, new in _QWEN_NAMES.items()}
    build.weights.rename(renames | {r"^(model\.)?mtp\.0\.": f"{prefix}."})
    build.weights.skip(_UNUSED.format(prefix=prefix))
    return prefix


@dataclass(frozen=True)
class MtpInputs:
    embedding: Embedding
    embedding_norm: Tensor
    hidden_norm: Tensor
    num_streams: int
    eps: float

    @classmethod
    def load(
        cls,
        build: LayerBuilder,
        prefix: str,
        embedding: Embedding,
        num_streams: int = 1,
        *,
        shares_gains: bool = True,
    ) -> "MtpInputs":
        """Each stream is normed by itself, with the same gains or with its own."""
        gains = build.norm(f"{prefix}.hnorm", build.hidden * (1 if shares_gains else num_streams))
        hidden_norm = gains.repeat(num_streams if shares_gains else 1)
        return cls(embedding, build.norm(f"{prefix}.enorm"), hidden_norm, num_streams, build.eps)

    def __call__(self, ops: Ops, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The embeddings and the hidden rows, both normed."""
        assert context.hidden_rows
        embedded = self.embedding(ops, context)
        hidden = context.hidden_rows.take(ops, ops.repeat(embedded, self.num_streams))
        return (
            ops.add_rms_norm(embedded, None, self.embedding_norm, self.eps),
            ops.add_rms_norm(hidden, None, self.hidden_norm, self.eps, self.num_streams),
        )


@dataclass(frozen=True)
class StreamsMtp:
    """Of several residual streams, each starts as a projection of its own row, plus one of the embedding."""

    inputs: MtpInputs
    of_embedding: Matrix
    of_streams: Matrix
    layer: StreamLayer
    head: Matrix

    @classmethod
    def load(
        cls, build: LayerBuilder, prefix: str, inputs: MtpInputs, layer: StreamLayer, head: Matrix
    ) -> "StreamsMtp":
        of_stream = build.weight(f"{prefix}.h_proj", build.hidden, build.hidden)
        of_streams = build.grouped(fused.stack([of_stream] * inputs.num_streams))
        return cls(
            inputs, build.linear(prefix, {"e_proj": build.hidden}, build.hidden), of_streams, layer, head
        )

    @property
    def hidden_width(self) -> int:
        return len(self.inputs.hidden_norm)

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        embedded, hidden = self.inputs(ops, context)
        streams = ops.linear(hidden, self.of_streams)
        ops.add(streams, ops.repeat(ops.linear(embedded, self.of_embedding), self.inputs.num_streams))
        return self.layer(ops, streams, context)
