"""Norms and rotates query and key heads, and writes keys and values to their slots in the same pass."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.kv_int8 import hadamard_size
from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.rowwise import inverse_rms, load_floats
from kvrelay_kernels.weights import Rope

_TILE_VALUES = 1024


def rope_store(
    qkv: Tensor,
    rope: Rope,
    head_dim: int,
    layer: Tensor | None,
    batch: Batch,
    scales: Tensor | None = None,
    *,
    quantized: bool = False,
) -> Tensor:
    """`layer` is [KV heads, slots, 2, head_dim], or None if all of the heads are queries.

    `quantized` is that of the pool that the queries will meet.
    """
    num_heads, num_kv_heads = qkv.shape[1] // head_dim, 0 if layer is None else len(layer)
    queries = qkv.new_empty(len(qkv), (num_heads - 2 * num_kv_heads) * head_dim)
    tile = max(1, _TILE_VALUES // padded(head_dim))
    launch(
        _rope_store,
        (tiles(len(qkv) * num_heads, tile),),
        *(qkv, queries, layer, scales, rope.rotation, rope.query_norm, rope.key_norm, rope.value_norm),
        *(
            rope.query_gains,
            rope.eps,
            batch.positions,
            batch.slots,
            len(qkv),
            0 if layer is None else layer.shape[1],
        ),
        SLOT_STRIDE=batch.slots.stride(0),
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        PAIRS=rope.rotation.shape[2],
        HADAMARD_ROUNDS=hadamard_size(head_dim).bit_length() - 1 if quantized else 0,
        TILE=tile,
        COLUMNS=padded(head_dim),
    )
    return queries


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def _rope_store(
    qkv, queries, layer, scales, rotation, query_norm, key_norm, value_norm, query_gains, eps, positions,
    slots, num_rows, num_slots, SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    HADAMARD_ROUNDS: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    QUERY_HEADS: tl.constexpr = HEADS - 2 * KV_HEADS
    item = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    row, head, column = item // HEADS, item % HEADS, tl.arange(0, COLUMNS)[None, :]
    live, other = (row < num_rows) & (column < DIM), partner(column, PAIRS)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS

    given = load_floats(qkv + item * DIM + column, live)
    own, paired = given, load_floats(qkv + item * DIM + other, live)
    if query_norm is not None:
        scale = inverse_rms(own, DIM, eps)
        own *= scale * _gains(query_norm, key_norm, is_query, column, column < DIM)
        paired *= scale * _gains(query_norm, key_norm, is_query, other, column < DIM)
    if value_norm is not None:
        given *= inverse_rms(given, DIM, eps) * tl.load(value_norm + column, column < DIM, 0)
    position = tl.load(positions + row, row < num_rows, 0)
    turned = rotate(own, paired, column, position, rotation, PAIRS)
    if query_gains is not None:
        turned *= tl.where(is_query, tl.load(query_gains + position), 1)
    if HADAMARD_ROUNDS > 0:
        turned = _hadamard(turned, HADAMARD_ROUNDS) * tl.where(is_query, 1, 1 / (1 << HADAMARD_ROUNDS))

    tl.store(queries + (row * QUERY_HEADS + head) * DIM + column, turned, live & is_query)
    if KV_HEADS > 0:
        slot = tl.load(slots + row * SLOT_STRIDE, row < num_rows, -1)
        entry = ((head - QUERY_HEADS) % KV_HEADS * num_slots + slot) * 2 + is_value.to(tl.int64)
        stored, stores = tl.where(is_value, given, turned), (head >= QUERY_HEADS) & (slot >= 0)
        if scales is not None:
            stored, scale = _encode(stored)
            tl.store(scales + entry, scale, stores)
        tl.store(layer + entry * DIM + column, stored, stores & (column < DIM))


@triton.jit
def _hadamard(heads, ROUNDS: tl.constexpr):
    """See kv_int8.py. Each round puts the sums of a block's neighbours before their differences."""
    for _ in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(heads, [heads.numel >> ROUNDS, 1 << (ROUNDS - 1), 2]))
        heads = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), heads.shape)
    return heads


@triton.jit
def _encode(heads):
    """See kv_int8.py. A maximum skips NaN and a sum doesn't. Adding 1.5 * 2**23 rounds into the low bits."""
    scale = tl.maximum(tl.max(tl.abs(heads), 1, keep_dims=True) / 127, 2.0**-126)
    scale += tl.sum(heads * 0, 1, keep_dims=True)
    return (heads / scale + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8), scale


@triton.jit
def _gains(query_norm, key_norm, is_query, column, mask):
    return tl.where(is_query, tl.load(query_norm + column, mask, 0), tl.load(key_norm + column, mask, 0))


@triton.jit
def partner(column, PAIRS: tl.constexpr):
    """The column that turns with this one."""
    return tl.where(column < PAIRS, column + PAIRS, tl.where(column < 2 * PAIRS, column - PAIRS, column))


@triton.jit
def rotate(own, paired, column, position, rotation, PAIRS: tl.constexpr):
    angle, turns = rotation + position * (2 * PAIRS) + column % PAIRS, column < 2 * PAIRS
    cos, sin = tl.load(angle, turns, 1), tl.load(angle + PAIRS, turns, 0)
    return own * cos + tl.where(column < PAIRS, -paired, paired) * sin
