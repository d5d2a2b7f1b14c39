"""The layer that mixes rows of an n-gram table into the residual streams. It is whole on every rank."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.weights import Matrix
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.context import ForwardContext
from pod_engine.models.layers.hyper_connections import StreamNorm
from pod_engine.models.ngram_input import NgramInput


@dataclass(frozen=True)
class NgramEmbedding:
    """Adds a token's n-gram rows to each stream, as far as they match it, and a convolution of that."""

    source: NgramInput
    table: int  # of the source's
    keys: Matrix
    value: Matrix
    key_norm: StreamNorm
    query_norm: StreamNorm
    conv_norm: StreamNorm
    conv: Tensor
    dilation: int
    conv_state: slice

    @classmethod
    def load(
        cls, build: LayerBuilder, prefix: str, source: NgramInput, layer: int, num_streams: int, taps: int
    ) -> "NgramEmbedding":
        key, query, conv = (
            StreamNorm.load(build, f"{prefix}.norm_{name}", num_streams) for name in ("key", "query", "conv")
        )
        width, ngrams = len(key.weight), source.ngrams
        return cls(
            source=source,
            table=ngrams.layers.index(layer),
            keys=build.linear(prefix, {"key_proj": width}, ngrams.width),
            value=build.linear(prefix, {"value_proj": build.hidden}, ngrams.width),
            key_norm=key,
            query_norm=query,
            conv_norm=conv,
            conv=build.conv(f"{prefix}.conv1d", width, taps),
            dilation=ngrams.size,
            conv_state=build.cache.add_state([(taps - 1) * ngrams.size * width]),
        )

    def __call__(self, ops: Ops, streams: Tensor, context: ForwardContext) -> None:
        rows, states = ops.ngram_rows(self.source.lane, self.table), context.states[:, self.conv_state]
        keys, queries = self.key_norm(ops, ops.linear(rows, self.keys)), self.query_norm(ops, streams)
        gated = ops.match_gate(keys, queries, ops.linear(rows, self.value))
        ops.add(gated, ops.conv(self.conv_norm(ops, gated), self.conv, self.dilation, states, context.batch))
        ops.add(streams, gated)
