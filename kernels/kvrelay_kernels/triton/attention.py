"""Causal attention over pages. A tile's rows are (token, query head) pairs that share one KV head.

A chunk is cut into tiles of tokens. A decode row is too little work for the card, so its keys are dealt out
among programs, in spans at fixed positions, and a second kernel joins their sums. A draft's row takes the
same path, and so has the bits that it would have had as a decode row.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch, Selection
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.weights import AttentionParams

SPAN_KEYS, SPLITS = 256, 16
LOG2_E = tl.constexpr(math.log2(math.e))


class Tile(NamedTuple):
    rows: int  # of a chunk
    keys: int
    warps: int
    stages: int  # looking a page up takes one or two of them


def attention(
    queries: Tensor,
    layer: Tensor,
    batch: Batch,
    extent: Extent,
    params: AttentionParams,
    selection: Selection | None,
    tile: Tile | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`layer` is [KV heads, slots, 2, head_dim]. An int8 one has a scale for each head. `tile` is to tune."""
    out = torch.empty_like(queries)
    row_tile = tile or _row_tile(queries.dtype, layer.shape[3], selection)
    by_row = partial(_by_row, queries, layer, scales, batch, extent, params, selection, out, row_tile)
    by_row(range(extent.num_decode_rows), SPLITS)
    if selection:  # each row has keys of its own
        by_row(range(extent.num_decode_rows, len(out)), 1)
    elif extent.num_chunks:
        sizes = _sizes(queries, layer, batch, params)
        rows, keys, warps, stages = tile or _chunk_tile(queries.dtype, layer.shape[3], scales is not None)
        launch(
            _chunks,
            (len(layer), tiles(extent.longest_chunk * sizes["GROUP"], rows), extent.num_chunks),
            *(queries, layer, scales, out, batch.positions, batch.block_table, batch.sizes, layer.shape[1]),
            *(params.sinks, batch.query_starts, extent.num_decoding),
            **sizes,
            ROWS=rows,
            KEYS=keys,
            num_warps=warps,
            num_stages=stages,
        )
    return out


def _sizes(queries: Tensor, layer: Tensor, batch: Batch, params: AttentionParams) -> dict[str, Any]:
    num_kv_heads, _, _, dim = layer.shape
    return {
        "KV_HEADS": num_kv_heads,
        "GROUP": queries.shape[1] // (num_kv_heads * dim),
        "DIM": dim,
        "COLUMNS": padded(dim, 16),
        "PAGE": batch.page_size,
        "TABLE_STRIDE": batch.block_table.stride(0),
        "SCALE": LOG2_E.value * (params.scale or dim**-0.5),
        "WINDOW": params.window,
        "FIRST": params.first,
    }


def _head_bytes(dtype: torch.dtype, head_dim: int) -> int:
    """As it is multiplied, which is in the queries' dtype."""
    return padded(head_dim, 64) * dtype.itemsize


def _chunk_tile(dtype: torch.dtype, head_dim: int, widens: bool) -> Tile:
    """It fits the 99 KiB of shared memory that every card from sm_80 has. Widening int8 takes registers."""
    if dtype == torch.float32:  # with no tensor cores
        return Tile(32, 32, 4, 1) if _head_bytes(dtype, head_dim) <= 512 else Tile(16, 16, 4, 1)
    by_bytes = {128: Tile(128, 64, 4, 3), 256: Tile(128, 64, 8, 3), 512: Tile(64, 16 if widens else 32, 4, 2)}
    return by_bytes.get(_head_bytes(dtype, head_dim), Tile(16, 16, 4, 2))


def _row_tile(dtype: torch.dtype, head_dim: int, selection: Selection | None) -> Tile:
    """Small, so that several programs share a multiprocessor and hide each other's waits for memory.

    Triton divides the stages after the first among a chain of dependent loads: the chosen group if there is
    a selection, the page, and the keys. Each needs two for one block to load while another is multiplied.
    """
    stages = 1 if dtype == torch.float32 else 1 + 2 * (3 if selection else 2)
    return Tile(0, min(64, max(16, 16384 // _head_bytes(dtype, head_dim))), 4, stages)


@triton.jit(do_not_specialize=["num_slots", "first_sequence"])
def _chunks(
    queries, layer, scales, out, positions, block_table, sizes, num_slots, sinks, query_starts,
    first_sequence,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, FIRST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    first_item = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the longest work starts first
    first_row = tl.load(query_starts + sequence)
    num_tokens = tl.load(query_starts + sequence + 1) - first_row
    if first_item >= num_tokens * GROUP:
        return
    item, column = first_item + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    token, start = item // GROUP, tl.load(positions + first_row)
    cell = (((first_row + token).to(tl.int64) * KV_HEADS + head) * GROUP + item % GROUP)[
        :, None
    ] * DIM + column
    live = (token < num_tokens)[:, None] & (column < DIM)
    own = tl.load(queries + cell, live, 0)

    pages = block_table + sequence * tl.load(sizes + 1) * TABLE_STRIDE
    entries, position = _head(layer, head, num_slots, DIM), start + token[:, None]
    if scales is not None:
        scales = _head(scales, head, num_slots, 1)
    end = start + tl.minimum(num_tokens, (first_item + ROWS - 1) // GROUP + 1)
    sums, peak, total = nothing_seen(sinks, head * GROUP + item % GROUP, True, COLUMNS)
    if WINDOW is None:  # the keys before the tile's first token need no mask
        first_masked = (start + first_item // GROUP + 1) // KEYS * KEYS
        if FIRST > 0:
            first_masked = tl.maximum((first_masked - FIRST) // KEYS, 0) * KEYS + tl.minimum(
                first_masked, FIRST
            )
        for first in range(FIRST, first_masked, KEYS):
            key = first + tl.arange(0, KEYS)
            slot = tl.load(pages + key // PAGE * TABLE_STRIDE) * PAGE + key % PAGE
            sums, peak, total = _attend(own, sums, peak, total, entries, scales, slot, None, None, DIM, SCALE)
    else:
        first_masked = first_visible(start + first_item // GROUP, WINDOW, FIRST)
    for first in range(first_masked, end, KEYS):
        key = first + tl.arange(0, KEYS)
        slot = tl.load(pages + key // PAGE * TABLE_STRIDE, key < end, 0) * PAGE + key % PAGE
        visible = key[None, :] <= position
        if FIRST > 0:
            visible &= key[None, :] >= tl.minimum(position, FIRST)
        if WINDOW is not None:
            visible &= key[None, :] > position - WINDOW
        sums, peak, total = _attend(
            own, sums, peak, total, entries, scales, slot, key < end, visible, DIM, SCALE
        )
    tl.store(out + cell, sums / total[:, None], live)


def _by_row(
    queries: Tensor,
    layer: Tensor,
    scales: Tensor | None,
    batch: Batch,
    extent: Extent,
    params: AttentionParams,
    selection: Selection | None,
    out: Tensor,
    tile: Tile,
    rows: range,
    splits: int,
) -> None:
    """With more than one split, `rows` start at 0."""
    sizes, num_heads = _sizes(queries, layer, batch, params), queries.shape[1] // layer.shape[3]
    parts, weights = out, None
    if splits > 1:
        parts = queries.new_empty((len(rows), num_heads, splits, layer.shape[3]), dtype=torch.float32)
        weights = parts.new_empty(parts.shape[:3])
    launch(
        _rows,
        (len(rows) * len(layer), splits),
        *(queries, layer, scales, parts, batch.positions, batch.block_table, batch.sizes, layer.shape[1]),
        *(params.sinks, weights, extent.row_sequences, rows.start, selection.groups if selection else None),
        **sizes,
        ROWS=padded(sizes["GROUP"], 16),
        KEYS=tile.keys,
        SPAN=SPAN_KEYS,
        SPLITS=splits,
        NUM_GROUPS=selection.groups.shape[1] if selection else 0,
        GROUP_SIZE=selection.group_size if selection else 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if weights is not None:
        join_splits(parts, weights, out)


def join_splits(parts: Tensor, weights: Tensor, out: Tensor) -> None:
    """From [rows, heads, splits, dim] means, with the logarithms of their weights."""
    num_rows, num_heads, splits, dim = parts.shape
    count, columns = num_rows * num_heads, padded(dim, 16)
    heads = max(1, 256 // columns)
    shape = {"DIM": dim, "COLUMNS": columns, "SPLITS": splits, "TILE": heads}
    launch(_join, (tiles(count, heads),), parts, weights, out, count, **shape)


@triton.jit(do_not_specialize=["num_slots", "first_row"])
def _rows(
    queries, layer, scales, parts, positions, block_table, sizes, num_slots, sinks, weights, row_sequences,
    first_row, groups,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, FIRST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
):  # fmt: skip
    row, head, split = first_row + tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    seen = tl.load(positions + row) + 1
    first_key = first_visible(seen - 1, WINDOW, FIRST)
    num_keys = seen - first_key
    if groups is not None:  # the chosen groups side by side, and then the unfinished one
        seen = num_keys
        num_chosen = tl.minimum(seen // GROUP_SIZE, NUM_GROUPS)
        num_keys = num_chosen * GROUP_SIZE + seen % GROUP_SIZE
    member, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    query_head = (row.to(tl.int64) * KV_HEADS + head) * GROUP + member
    if split * SPAN >= num_keys:
        if SPLITS > 1:
            tl.store(weights + query_head * SPLITS + split, -float("inf"), member < GROUP)
        return

    live = (member < GROUP)[:, None] & (column < DIM)
    own = tl.load(queries + query_head[:, None] * DIM + column, live, 0)
    pages = block_table + tl.load(row_sequences + row) * tl.load(sizes + 1) * TABLE_STRIDE
    entries = _head(layer, head, num_slots, DIM)
    if scales is not None:
        scales = _head(scales, head, num_slots, 1)
    rounds, rest = num_keys // (SPLITS * SPAN), num_keys % (SPLITS * SPAN) - split * SPAN
    sums, peak, total = nothing_seen(sinks, head * GROUP + member % GROUP, split == 0, COLUMNS)
    for done in range(0, rounds * SPAN + tl.minimum(tl.maximum(rest, 0), SPAN), KEYS):
        key = (done // SPAN * SPLITS + split) * SPAN + done % SPAN + tl.arange(0, KEYS)
        exists = key < num_keys
        if groups is not None:
            rank = key // GROUP_SIZE
            group = tl.load(groups + row * NUM_GROUPS + rank, rank < num_chosen, 0)
            key = tl.where(rank < num_chosen, group, seen // GROUP_SIZE) * GROUP_SIZE + key % GROUP_SIZE
        key += first_key
        slot = tl.load(pages + key // PAGE * TABLE_STRIDE, exists, 0) * PAGE + key % PAGE
        sums, peak, total = _attend(
            own, sums, peak, total, entries, scales, slot, exists, exists[None, :], DIM, SCALE
        )
    tl.store(parts + (query_head[:, None] * SPLITS + split) * DIM + column, sums / total[:, None], live)
    if SPLITS > 1:
        tl.store(weights + query_head * SPLITS + split, peak + tl.log2(total), member < GROUP)


@triton.jit(do_not_specialize=["count"])
def _join(
    parts, weights, out, count,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """`weights` are logarithms. A split that had no keys wrote no part."""
    head = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), count - 1)[:, None]
    split, column = head * SPLITS + tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(weights + split)
    share = tl.exp2(weight - tl.max(weight, 1, keep_dims=True))
    written = (weight != -float("inf"))[:, :, None] & (column < DIM)[:, None, :]
    part = tl.load(parts + split[:, :, None] * DIM + column[:, None, :], written, 0)
    joined = tl.sum(part * share[:, :, None], 1) / tl.sum(share, 1, keep_dims=True)
    tl.store(out + head * DIM + column, joined, column < DIM)


@triton.jit
def _head(layer, head, num_slots, DIM: tl.constexpr):
    return layer + head.to(tl.int64) * num_slots * (2 * DIM)


@triton.jit
def first_visible(position, WINDOW: tl.constexpr, FIRST: tl.constexpr):
    first = 0
    if FIRST > 0:
        first = tl.minimum(position, FIRST)
    if WINDOW is not None:
        first = tl.maximum(position + 1 - WINDOW, first)
    return first


@triton.jit
def nothing_seen(sinks, query_head, counts_sink, COLUMNS: tl.constexpr):
    """A running softmax before its first key. Its peak is finite, since a block may have no visible key."""
    total = tl.zeros(query_head.shape, tl.float32)
    peak = total - 1e30
    if sinks is not None:
        peak = tl.where(counts_sink, tl.load(sinks + query_head) * LOG2_E, peak)
        total = tl.where(counts_sink, total + 1, total)
    return tl.zeros([query_head.shape[0], COLUMNS], tl.float32), peak, total


@triton.jit
def _attend(
    queries, sums, peak, total, entries, scales, slot, exists, visible, DIM: tl.constexpr, SCALE: tl.constexpr
):
    """Add a block of keys to a running softmax. An unwritten slot may hold NaN, so it is never loaded."""
    column = tl.arange(0, queries.shape[1])[None, :]
    at, mask = entries + slot.to(tl.int64)[:, None] * (2 * DIM) + column, column < DIM
    if exists is not None:
        mask &= exists[:, None]
    keys = tl.load(at, mask, 0).to(queries.dtype)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if scales is not None:
        scores *= _load_scales(scales, slot, exists)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
    values, factors = tl.load(at + DIM, mask, 0).to(queries.dtype), weights
    if scales is not None:
        factors *= _load_scales(scales + 1, slot, exists)
    sums = tl.dot(factors.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
    return sums, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _load_scales(scales, slot, exists):
    at = scales + slot * 2
    return (tl.load(at) if exists is None else tl.load(at, exists, 0))[None, :]
