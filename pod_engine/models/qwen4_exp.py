"""Qwen3.8-Flash-Next: several residual streams, into which some layers mix rows of an n-gram table."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay_kernels.interface import Ops
from kvrelay_kernels.lane import Lane
from kvrelay_kernels.weights import Matrix
from pod_engine.models.decoder import load_token_mixer
from pod_engine.models.mlp import Mixture
from pod_engine.models.ngram_tables import NgramConfig
from pod_engine.models.parts import Block, Embedder, ForwardContext, Parts


@dataclass(frozen=True)
class StreamNorm:
    weight: Tensor
    eps: float
    num_streams: int

    @classmethod
    def load(cls, parts: Parts, name: str) -> "StreamNorm":
        num_streams = parts.config.size("hc_count", 4)
        return cls(parts.norm(name, num_streams * parts.hidden), parts.eps, num_streams)

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        return ops.add_rms_norm(streams, None, self.weight, self.eps, self.num_streams)


@dataclass(frozen=True)
class StreamReader:
    """Blends the streams into one input, with gates that it computes from all of them."""

    norm: StreamNorm
    down: Matrix
    up: Matrix

    @classmethod
    def load(cls, parts: Parts, prefix: str) -> "StreamReader":
        norm, rank = StreamNorm.load(parts, f"{prefix}.hc_norm"), parts.config.size("hc_lowrank", 320)
        down = parts.linear(prefix, {"input_mix_weight_down": rank}, len(norm.weight))
        return cls(norm, down, parts.linear(prefix, {"input_mix_weight_up": len(norm.weight)}, rank))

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
    def load(cls, parts: Parts, prefix: str, block: Block) -> "HyperConnection":
        reader = StreamReader.load(parts, prefix)
        outputs = {"block_inject_weight": reader.norm.num_streams}
        return cls(reader, block, parts.linear(prefix, outputs, len(reader.norm.weight)))

    def __call__(self, ops: Ops, streams: Tensor, context: ForwardContext) -> None:
        x, normed = self.reader(ops, streams)
        update, logits = self.block(ops, x, context), ops.linear(normed, self.shares)
        ops.inject(streams, update, logits, scale=1 / self.shares.outputs, gain=2)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Adds a token's n-gram rows to each stream, as far as they match it, and a convolution of that."""

    table: int  # of the lane's
    keys: Matrix
    value: Matrix
    key_norm: StreamNorm
    query_norm: StreamNorm
    conv_norm: StreamNorm
    conv: Tensor
    dilation: int
    conv_state: slice

    @classmethod
    def load(cls, parts: Parts, prefix: str, ngrams: NgramConfig, table: int) -> "PerLayerEmbedding":
        key, query, conv = (
            StreamNorm.load(parts, f"{prefix}.norm_{name}") for name in ("key", "query", "conv")
        )
        width, taps = len(key.weight), parts.config.size("ple_conv_kernel_size", 4)
        return cls(
            table=table,
            keys=parts.linear(prefix, {"key_proj": width}, ngrams.width),
            value=parts.linear(prefix, {"value_proj": parts.hidden}, ngrams.width),
            key_norm=key,
            query_norm=query,
            conv_norm=conv,
            conv=parts.conv(f"{prefix}.conv1d", width, taps),
            dilation=ngrams.size,
            conv_state=parts.state_columns([(taps - 1) * ngrams.size * width]),
        )

    def __call__(self, ops: Ops, streams: Tensor, context: ForwardContext) -> None:
        assert context.lane
        rows, states = ops.ngram_rows(context.lane, self.table), context.states[:, self.conv_state]
        keys, queries = self.key_norm(ops, ops.linear(rows, self.keys)), self.query_norm(ops, streams)
        gated = ops.match_gate(keys, queries, ops.linear(rows, self.value))
        ops.add(gated, ops.conv(self.conv_norm(ops, gated), self.conv, self.dilation, states, context.batch))
        ops.add(streams, gated)


@dataclass(frozen=True)
class Qwen4Exp:
    embedding: Embedder
    head: Matrix
    updates: list[HyperConnection | PerLayerEmbedding]
    final_reader: StreamReader

    @classmethod
    def load(cls, parts: Parts) -> "Qwen4Exp":
        ngrams = NgramConfig.read(parts.config)
        updates: list[HyperConnection | PerLayerEmbedding] = []
        for index in range(parts.config.size("num_hidden_layers")):
            prefix = f"model.layers.{index}"
            if ngrams and index in ngrams.layers:
                updates.append(
                    PerLayerEmbedding.load(parts, f"{prefix}.ple", ngrams, ngrams.layers.index(index))
                )
            updates += [
                HyperConnection.load(
                    parts, f"{prefix}.attn_hyper_connection", load_token_mixer(parts, index)
                ),
                HyperConnection.load(
                    parts, f"{prefix}.mlp_hyper_connection", Mixture.load(parts, f"{prefix}.mlp")
                ),
            ]
        return cls(
            *parts.embedding_and_head(), updates, StreamReader.load(parts, "model.hyper_connection_mixer")
        )

    def forward(self, ops: Ops, context: ForwardContext) -> Tensor:
        if isinstance(context.lane, Lane):
            ops.request_ngrams(context.lane, context.batch)  # first, so that it works while the layers do
        streams = ops.repeat(self.embedding(ops, context), self.final_reader.norm.num_streams)
        for update in self.updates:
            update(ops, streams, context)
        return self.final_reader(ops, streams)[0]
