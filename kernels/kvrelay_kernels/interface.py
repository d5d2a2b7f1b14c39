"""The one op interface that every back end implements."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.fused import Weight
from kvrelay_kernels.kv_pool import KVPool, KVShape
from kvrelay_kernels.lane import Lane, LaneTap
from kvrelay_kernels.weights import (
    AttentionParams,
    Compressor,
    DeltaRule,
    Experts,
    Indexer,
    LatentRope,
    Matrix,
    Rope,
    Routing,
    StreamMixing,
)


@dataclass(frozen=True)
class Batch:
    """The int32 staging buffers that describe a forward. Every step rewrites them in place.

    In `slots` and `block_table`, the entries of the paged cache groups alternate. Ops take one group's view.
    """

    sizes: Tensor  # the number of sequences, and the width of the block table
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows] where each row's key and value go; -1 for nowhere
    query_starts: Tensor  # [sequences + 1] each sequence's first row
    block_table: Tensor  # [sequences * width] each sequence's page numbers, padded with 0
    state_sources: Tensor  # [sequences] the recurrent state before each one's first row; unread at position 0
    state_targets: Tensor  # [rows] where the state after each row goes; -1 for nowhere; never a source
    ngram_context: Tensor  # [sequences * (n - 1)] the tokens before each one's first row
    page_size: int
    num_groups: int = 1

    def of_group(self, group: int) -> "Batch":
        if self.num_groups == 1:
            return self
        own = slice(group, None, self.num_groups)
        return replace(self, slots=self.slots[own], block_table=self.block_table[own], num_groups=1)

    def lengths(self, num_rows: int, context_length: int) -> dict[str, int]:
        """How much of each buffer the last step has filled."""
        num_sequences, width = self.sizes.tolist()
        return dict.fromkeys(("token_ids", "positions", "state_targets"), num_rows) | {
            "sizes": 2,
            "slots": num_rows * self.num_groups,
            "query_starts": num_sequences + 1,
            "block_table": num_sequences * width * self.num_groups,
            "state_sources": num_sequences,
            "ngram_context": num_sequences * context_length,
        }


@dataclass(frozen=True)
class Entries:
    """One layer's cached vectors: one for each group of `ratio` tokens, which lies across their slots."""

    pool: Tensor  # [slots, width]: a layer of a KV pool's `entries`
    batch: Batch  # its cache group's view
    dim: int
    ratio: int = 1


@dataclass(frozen=True)
class Selection:
    """Each row's groups of keys, in the form of the back end that chose them."""

    groups: Tensor
    group_size: int


@dataclass(frozen=True)
class Routes:
    chosen: Tensor  # [rows, top_k] int32 experts, the best first or in a table's order
    weights: Tensor  # [rows, top_k] float32


@dataclass(frozen=True)
class RouteStore:
    """Where one layer keeps each token's chosen experts."""

    pool: Tensor  # [slots, top_k] uint8 or int16: some columns of a pool's `entries`
    batch: Batch  # its cache group's view


class Ops(Protocol):
    """The ops of a forward, on [rows, width] activations.

    A back end picks their dtype, and may record the calls and run them later. So a model passes activations
    from op to op, and never looks inside one. A row may be several equally wide streams, side by side.
    `states` is a layer's own columns of the float32 [states, width] pool of recurrent states.
    """

    def embed(self, table: Matrix, token_ids: Tensor, first: int | None = None) -> Tensor:
        """With `first`, the table is a shard that starts at that token, and other tokens give zeros."""

    def collective(self, x: Tensor, call: Callable[[Tensor], None]) -> None:
        """Have `call` change the rows in place, between the ops before and after."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """The matrix's activation of x @ weight.T + bias."""

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        token_ids: Tensor | None = None,
        store: RouteStore | None = None,
    ) -> Routes:
        """Ties go to the lower expert. Only a routing with a table needs the tokens."""

    def experts(self, x: Tensor, routes: Routes, experts: Experts) -> Tensor:
        """The weighted sum of each row's experts."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, num_streams: int = 1
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of each stream of the sum."""

    def add(self, total: Tensor, x: Tensor) -> None:
        """In place."""

    def multiply(self, product: Tensor, x: Tensor) -> None:
        """In place."""

    def scale(self, x: Tensor, factor: float) -> None:
        """In place."""

    def silu(self, x: Tensor, scale: float) -> Tensor:
        """silu(scale * x)"""

    def repeat(self, x: Tensor, num_streams: int) -> Tensor: ...

    def gate(self, x: Tensor, logits: Tensor, num_streams: int = 1) -> Tensor:
        """The mean over streams of x * sigmoid(logits)."""

    def inject(self, streams: Tensor, update: Tensor, logits: Tensor, scale: float, gain: float) -> None:
        """Add update * gain * sigmoid(scale * logit) to each stream in place. It has one logit."""

    def match_gate(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        """For each stream, value * sigmoid(m), where m is the signed root of key @ query / sqrt(width)."""

    def join_heads(self, fronts: Tensor, backs: Tensor, num_heads: int) -> Tensor:
        """Each head of `fronts`, followed by the same head of `backs`."""

    def read_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing) -> Tensor:
        """The sum of the streams, each times sigmoid(its logit) + eps. Further logits are not read."""

    def mix_streams(self, streams: Tensor, logits: Tensor, mixing: StreamMixing, update: Tensor) -> None:
        """In place: mix the streams, and add update * 2 * sigmoid(its logit) to each."""

    def rope_store(self, qkv: Tensor, rope: Rope, pool: KVPool, layer: int, batch: Batch) -> Tensor:
        """Apply `rope`, store keys and values in the batch's slots, and return the queries.

        For a quantized pool, queries and keys are then transformed as in kv_int8.py.
        """

    def rotate_queries(self, queries: Tensor, rope: Rope, shape: KVShape, batch: Batch) -> Tensor:
        """The same for a layer that stores nothing, because it reads another layer's keys and values."""

    def select_keys(
        self,
        queries: Tensor,
        keys: Tensor,
        indexer: Indexer,
        index_keys: Tensor,
        states: Tensor,
        batch: Batch,
    ) -> Selection:
        """Store the key of each group that a row finishes, and choose each row's groups.

        `index_keys` is one layer of the KV pool's. `states` has the last group_size - 1 rows of `keys`.
        """

    def attention(
        self,
        queries: Tensor,
        pool: KVPool,
        layer: int,
        batch: Batch,
        params: AttentionParams,
        selection: Selection | None = None,
    ) -> Tensor:
        """Attend from each row to its sequence's stored tokens, up to its own position."""

    def turn_heads(self, x: Tensor, rope: LatentRope, dim: int, batch: Batch) -> Tensor:
        """Apply `rope` to each head of this width, at the row's position."""

    def store_entries(self, x: Tensor, rope: LatentRope, entries: Entries) -> None:
        """A row that finishes a group stores its entry, turned to the group's first position."""

    def compress(self, x: Tensor, compressor: Compressor, states: Tensor, batch: Batch) -> Tensor:
        """`x` is values and then scores. Only the rows that finish a group have a result.

        A state is each part's running softmax, as [parts, {peak, total, weighted sum}, dim].
        """

    def select_entries(
        self, queries: Tensor, weights: Tensor, rope: LatentRope, keys: Entries, count: int
    ) -> Selection:
        """Each row's best `count` entries, by the sum over heads of weight * relu(query @ key).

        The queries are turned by `rope` first. Ties go to the earlier entry.
        """

    def latent_attention(
        self,
        queries: Tensor,
        latents: Entries,
        value_dim: int,
        params: AttentionParams,
        compressed: Entries | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        """Attention in which all heads share each key, whose first `value_dim` values are also its value.

        One softmax covers the latents within the window, and the compressed entries of finished groups:
        those selected, or else all.
        """

    def conv(self, x: Tensor, weight: Tensor, dilation: int, states: Tensor, batch: Batch) -> Tensor:
        """silu of each channel's causal convolution. `weight` is [taps, width], oldest first."""

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule, then a norm and gate on each head. `rates` is write, then forget logits."""

    def request_ngrams(self, lane: Lane, batch: Batch) -> None:
        """Have the lane start on the batch's rows."""

    def ngram_rows(self, lane: Lane | LaneTap, table: int) -> Tensor:
        """Wait for the lane, and dequantize each token's rows of one table."""


class Backend(Protocol):
    """Logits are contiguous float32 rows. The host may read a result only after `wait`."""

    device: Device
    description: str

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """Take in an [outputs, inputs] weight, or a stack of them with a stack of biases.

        A gated one is the gate's rows followed by the up rows. Unless it must be `exact`, a CPU multiplies
        integer codes by inputs that it rounds to int8, each row by itself.
        """

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool: ...

    def attach_lane(self, lane: Lane | LaneTap) -> None:
        """Before the first forward whose ops name it."""

    def pick_rows(self, x: Tensor, rows: list[int]) -> Tensor: ...

    def edit(self, logits: Tensor, cells: NDArray[np.int64], changes: NDArray[np.float32]) -> None:
        """`changes` is a penalty and an addend for each cell, as [2, cells]. A cell that repeats counts once.

        A positive logit is divided by its penalty, and any other is multiplied by it.
        """

    def forbid(self, logits: Tensor, allowed: dict[int, NDArray[np.bool_]]) -> None:
        """Set the other tokens of these rows to minus infinity."""

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
        """Choose a token from each row, or -1 where the logits give no distribution.

        A row of `settings` is temperature, top-k, top-p, min-p and a uniform draw from [0, 1). The filters
        apply in that order and keep ties. The draw picks from the running sum over token ids. A negative one
        is for the race in race.py instead.
        """

    def score(self, logits: Tensor, token_ids: Tensor | list[int], num_top: int) -> tuple[Tensor, Tensor]:
        """Return [rows, 1 + num_top] ids and log-probabilities: the given token, then the likeliest.

        The tokens may be a result of `sample` that is still to come. One of -1 counts as 0.
        """

    def wait(self) -> None: ...
