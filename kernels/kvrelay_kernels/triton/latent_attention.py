"""Attention in which all heads share each key. A tile's rows are some heads of one token.

A decode row's keys are dealt out among programs, as in attention.py. A latent of 576 is read as its value of
512 and the rest, since a tile's sides are powers of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Entries, Selection
from kvrelay_kernels.triton.attention import (
    LOG2_E,
    SPAN_KEYS,
    SPLITS,
    first_visible,
    join_splits,
    nothing_seen,
)
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.weights import AttentionParams


def latent_attention(
    queries: Tensor,
    latents: Entries,
    value_dim: int,
    params: AttentionParams,
    compressed: Entries | None,
    selection: Selection | None,
    extent: Extent,
) -> Tensor:
    batch, num_heads = latents.batch, queries.shape[1] // latents.dim
    out, is_wide = queries.new_empty(len(queries), num_heads * value_dim), queries.dtype == torch.float32
    tile_heads = 16 if is_wide or num_heads <= 16 else 32

    def attend(rows: range, parts: Tensor, weights: Tensor | None) -> None:
        splits = 1 if weights is None else SPLITS
        launch(
            _latents,
            (len(rows) * tiles(num_heads, tile_heads), splits),
            *(queries, parts, weights, params.sinks, batch.positions, extent.row_sequences, batch.sizes),
            *(rows.start, latents.pool, batch.block_table),
            *((compressed.pool, compressed.batch.block_table) if compressed else (None, None)),
            selection.groups if selection else None,
            HEADS=num_heads,
            DIM=latents.dim,
            VALUE_DIM=value_dim,
            COLUMNS=padded(value_dim, 16),
            REST=padded(latents.dim - value_dim, 16),
            PAGE=batch.page_size,
            TABLE_STRIDE=batch.block_table.stride(0),
            SCALE=LOG2_E.value * (params.scale or latents.dim**-0.5),
            WINDOW=params.window,
            FIRST=params.first,
            RATIO=compressed.ratio if compressed else 1,
            SLOT_WIDTH=compressed.pool.shape[1] if compressed else 0,
            NUM_CHOSEN=selection.groups.shape[1] if selection else 0,
            ROWS=tile_heads,
            KEYS=16,  # with 32, latents of 576 overflow the shared memory of the smallest card
            SPAN=SPAN_KEYS,
            SPLITS=splits,
            num_warps=8,
            num_stages=1,
        )

    parts = queries.new_empty((extent.num_decode_rows, num_heads, SPLITS, value_dim), dtype=torch.float32)
    weights = parts.new_empty(parts.shape[:3])
    attend(range(extent.num_decode_rows), parts, weights)
    join_splits(parts, weights, out)
    attend(range(extent.num_decode_rows, len(out)), out, None)
    return out


@triton.jit(do_not_specialize=["first_row"])
def _latents(
    queries, parts, weights, sinks, positions, row_sequences, sizes, first_row, latents, block_table,
    compressed, compressed_table, chosen,
    HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
    REST: tl.constexpr, PAGE: tl.constexpr, TABLE_STRIDE: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, SLOT_WIDTH: tl.constexpr, NUM_CHOSEN: tl.constexpr,
    FIRST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    row, split = first_row + tl.program_id(0) // TILES, tl.program_id(1)
    head = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    query_head, seen = row.to(tl.int64) * HEADS + head, tl.load(positions + row) + 1
    first_key = first_visible(seen - 1, WINDOW, FIRST)
    num_latents, num_compressed = seen - first_key, 0 * seen
    if compressed is not None:
        num_compressed = seen // RATIO
    if chosen is not None:
        num_compressed, chosen = tl.minimum(num_compressed, NUM_CHOSEN), chosen + row * NUM_CHOSEN
    if split * SPAN >= tl.maximum(num_latents, num_compressed):
        if SPLITS > 1:
            tl.store(weights + query_head * SPLITS + split, -float("inf"), head < HEADS)
        return

    own = _load_in_two(queries + query_head * DIM, head < HEADS, DIM, VALUE_DIM, COLUMNS, REST)
    table_row = tl.load(row_sequences + row) * tl.load(sizes + 1) * TABLE_STRIDE
    softmax = nothing_seen(sinks, head % HEADS, split == 0, COLUMNS)
    softmax = _add_entries(
        own, softmax, latents, block_table + table_row, None, first_key, num_latents,
        1, DIM, DIM, VALUE_DIM, PAGE, TABLE_STRIDE, SCALE, KEYS, SPAN, SPLITS,
    )  # fmt: skip
    if compressed is not None:
        softmax = _add_entries(
            own, softmax, compressed, compressed_table + table_row, chosen, 0, num_compressed,
            RATIO, SLOT_WIDTH, DIM, VALUE_DIM, PAGE, TABLE_STRIDE, SCALE, KEYS, SPAN, SPLITS,
        )  # fmt: skip
    sums, peak, total = softmax
    column = tl.arange(0, COLUMNS)[None, :]
    at = parts + (query_head[:, None] * SPLITS + split) * VALUE_DIM + column
    tl.store(at, sums / total[:, None], (head < HEADS)[:, None] & (column < VALUE_DIM))
    if SPLITS > 1:
        tl.store(weights + query_head * SPLITS + split, peak + tl.log2(total), head < HEADS)


@triton.jit
def _load_in_two(
    vectors, exists, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr
):
    column, later = tl.arange(0, COLUMNS)[None, :], VALUE_DIM + tl.arange(0, REST)[None, :]
    front = tl.load(vectors[:, None] + column, exists[:, None] & (column < VALUE_DIM), 0)
    return front, tl.load(vectors[:, None] + later, exists[:, None] & (later < DIM), 0)


@triton.jit
def _add_entries(
    queries, softmax, pool, pages, chosen, first, count,
    RATIO: tl.constexpr, SLOT_WIDTH: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr, TABLE_STRIDE: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """This split's share of so many entries: those from `first` on, or those that are `chosen`."""
    front, rest = queries
    sums, peak, total = softmax
    split = tl.program_id(1)
    rounds, left = count // (SPLITS * SPAN), count % (SPLITS * SPAN) - split * SPAN
    for done in range(0, rounds * SPAN + tl.minimum(tl.maximum(left, 0), SPAN), KEYS):
        index = (done // SPAN * SPLITS + split) * SPAN + done % SPAN + tl.arange(0, KEYS)
        exists = index < count
        if chosen is not None:
            index = tl.load(chosen + index, exists, 0)
        position = (first + index) * RATIO
        slot = tl.load(pages + position // PAGE * TABLE_STRIDE, exists, 0) * PAGE + position % PAGE
        at = pool + (slot // RATIO).to(tl.int64) * (RATIO * SLOT_WIDTH)
        values, keys_rest = _load_in_two(at, exists, DIM, VALUE_DIM, front.shape[1], rest.shape[1])
        scores = tl.dot(front, tl.trans(values), input_precision="ieee")
        if VALUE_DIM < DIM:
            scores = tl.dot(rest, tl.trans(keys_rest), scores, input_precision="ieee")
        scores = tl.where(exists[None, :], scores * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return sums, peak, total
