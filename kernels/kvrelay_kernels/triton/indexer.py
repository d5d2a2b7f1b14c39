"""Sparse attention's indexer: stores a key for each finished group, and chooses each row's groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch, Entries
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.rope import partner, rope_store, rotate
from kvrelay_kernels.triton.rowwise import inverse_rms, load_floats
from kvrelay_kernels.triton.threshold import highest_cut
from kvrelay_kernels.triton.window import history, keep_last_rows, locate, rows_back
from kvrelay_kernels.weights import Indexer

# A row has a score for every group of the longest context, so a chunk is scored a slab at a time.
_SLAB_ROWS = 512
_KEY_ROWS, _SCORE_GROUPS = 16, 64
_LOWEST = tl.constexpr(-1e30)


def select_groups(
    queries: Tensor,
    keys: Tensor,
    indexer: Indexer,
    index_keys: Tensor,
    states: Tensor,
    batch: Batch,
    extent: Extent,
) -> Tensor:
    """[rows, num_groups] group numbers, rising. A row that has seen fewer gets them all."""
    rope, size, dim = indexer.rope, indexer.group_size, keys.shape[1]
    entries = Entries(index_keys, batch, dim, size)
    launch(
        _store_keys,
        (tiles(len(keys), _KEY_ROWS),),
        *history(keys, states, batch, extent),
        *(batch.positions, batch.slots, index_keys, rope.rotation, rope.key_norm, rope.eps, len(keys)),
        **_sizes(entries, indexer.first),
        SLOT_STRIDE=batch.slots.stride(0),
        PAIRS=rope.rotation.shape[2],
        ROWS=_KEY_ROWS,
    )
    keep_last_rows(keys, size - 1, states, batch, extent)
    heads = rope_store(queries, rope, dim, None, batch)
    return best_entries(heads, None, entries, indexer.num_groups, len(rope.rotation), extent, indexer.first)


def best_entries(
    queries: Tensor,
    weights: Tensor | None,
    keys: Entries,
    num_chosen: int,
    max_tokens: int,
    extent: Extent,
    first_position: int = 0,
) -> Tensor:
    """As `select_groups`, from queries that are turned. Without `weights`, every head counts the same."""
    batch, num_heads = keys.batch, queries.shape[1] // keys.dim
    groups = queries.new_empty((len(queries), num_chosen), dtype=torch.int32)
    shape = (min(len(queries), _SLAB_ROWS), max(1, max_tokens // keys.ratio))
    scores = queries.new_empty(shape, dtype=torch.float32)
    for first in range(0, len(queries), _SLAB_ROWS):
        count = min(_SLAB_ROWS, len(queries) - first)
        common = (scores, scores.shape[1], batch.positions, first)
        launch(
            _score_groups,
            (count, 1 if extent.num_chunks else min(64, tiles(scores.shape[1], 16 * _SCORE_GROUPS))),
            *(*common, queries, weights, keys.pool, extent.row_sequences, batch.block_table, batch.sizes),
            **_sizes(keys, first_position),
            NUM_GROUPS=num_chosen,
            HEADS=num_heads,
            ROWS=padded(num_heads, 16),
            PAGE=batch.page_size,
            TABLE_STRIDE=batch.block_table.stride(0),
            TILE=_SCORE_GROUPS,
        )
        sizes = {"SIZE": keys.ratio, "FIRST": first_position, "NUM_GROUPS": num_chosen}
        launch(_choose, (count,), *common, groups, **sizes, BLOCK=1024)
    return groups


def _sizes(keys: Entries, first: int) -> dict[str, int]:
    key_slots = 1 if first else keys.ratio
    return {
        "DIM": keys.dim,
        "COLUMNS": padded(keys.dim, 16),
        "SIZE": keys.ratio,
        "FIRST": first,
        "KEY_SLOTS": key_slots,
        "KEY_STRIDE": key_slots * keys.pool.shape[1],
    }


@triton.jit(do_not_specialize=["num_rows"])
def _store_keys(
    keys, states, state_stride, row_sequences, query_starts, sources, positions, slots, index_keys,
    rotation, norm, eps, num_rows,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    FIRST: tl.constexpr, KEY_SLOTS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], num_rows - 1)
    column, seen = tl.arange(0, COLUMNS)[None, :], tl.load(positions + row) + 1
    slot = tl.load(slots + row * SLOT_STRIDE)
    stores = ((seen - FIRST) % SIZE == 0) & (seen > FIRST) & (slot >= 0) & (column < DIM)
    other = partner(column, PAIRS)
    place = locate(keys, states, state_stride, row_sequences, query_starts, sources, positions, row, DIM)
    own = tl.zeros([ROWS, COLUMNS], tl.float32)
    paired = own
    for back in tl.static_range(SIZE):
        own += rows_back(place, back, column, stores, DIM, SIZE - 1) / SIZE
        paired += rows_back(place, back, other, stores, DIM, SIZE - 1) / SIZE
    if norm is not None:
        scale = inverse_rms(own, DIM, eps)
        own *= scale * tl.load(norm + column, column < DIM, 0)
        paired *= scale * tl.load(norm + other, column < DIM, 0)
    turned = rotate(own, paired, column, tl.maximum(seen - SIZE, 0), rotation, PAIRS)
    tl.store(index_keys + (slot // KEY_SLOTS).to(tl.int64) * KEY_STRIDE + column, turned, stores)


@triton.jit(do_not_specialize=["first_row"])
def _score_groups(
    scores, score_stride, positions, first_row, queries, weights, index_keys, row_sequences, block_table,
    sizes,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    FIRST: tl.constexpr, KEY_SLOTS: tl.constexpr,
    NUM_GROUPS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0)
    num_whole = (tl.load(positions + row) + 1 - FIRST) // SIZE
    if (num_whole <= NUM_GROUPS) | (tl.program_id(1) * TILE >= num_whole):
        return
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    own = tl.load(queries + (row * HEADS + head) * DIM + column, (head < HEADS) & (column < DIM), 0)
    pages = block_table + tl.load(row_sequences + row) * tl.load(sizes + 1) * TABLE_STRIDE
    for first in range(tl.program_id(1) * TILE, num_whole, tl.num_programs(1) * TILE):
        group = first + tl.arange(0, TILE)
        last = FIRST + group * SIZE + SIZE - 1
        slot = tl.load(pages + last // PAGE * TABLE_STRIDE, group < num_whole, 0) * PAGE + last % PAGE
        at = index_keys + (slot // KEY_SLOTS).to(tl.int64)[:, None] * KEY_STRIDE + column
        keys = tl.load(at, (group < num_whole)[:, None] & (column < DIM), 0)
        matches = tl.dot(own, tl.trans(keys), input_precision="ieee")
        matches = tl.where(matches > 0, matches, 0)
        if weights is not None:
            matches *= load_floats(weights + row * HEADS + head, head < HEADS)
        score = tl.sum(matches, 0)
        score = tl.where(score > _LOWEST, score, _LOWEST)  # never NaN, so every row finds its groups
        tl.store(scores + tl.program_id(0) * score_stride + group, score, group < num_whole)


@triton.jit(do_not_specialize=["first_row"])
def _choose(
    scores, score_stride, positions, first_row, groups,
    SIZE: tl.constexpr, FIRST: tl.constexpr, NUM_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Among equal scores the earlier groups win."""
    row = first_row + tl.program_id(0)
    num_whole = (tl.load(positions + row) + 1 - FIRST) // SIZE
    scores += tl.program_id(0) * score_stride
    groups += row * NUM_GROUPS
    if num_whole <= NUM_GROUPS:
        for first in range(0, NUM_GROUPS, BLOCK):
            group = first + tl.arange(0, BLOCK)
            tl.store(groups + group, group, group < NUM_GROUPS)
        return
    cut = highest_cut(scores, num_whole, NUM_GROUPS, None, None, BLOCK)
    ties_left, num_chosen = NUM_GROUPS + 0 * num_whole, 0
    for first in range(0, num_whole, BLOCK):
        group = first + tl.arange(0, BLOCK)
        ties_left -= tl.sum((tl.load(scores + group, group < num_whole, -float("inf")) > cut).to(tl.int32))
    for first in range(0, num_whole, BLOCK):
        group = first + tl.arange(0, BLOCK)
        score = tl.load(scores + group, group < num_whole, -float("inf"))
        ties = (score == cut).to(tl.int32)
        chosen = ((score > cut) | ((score == cut) & (tl.cumsum(ties) <= ties_left))).to(tl.int32)
        tl.store(groups + num_chosen + tl.cumsum(chosen) - 1, group, chosen > 0)
        ties_left -= tl.sum(ties)
        num_chosen += tl.sum(chosen)
