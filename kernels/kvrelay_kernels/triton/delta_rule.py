"""The gated delta rule: token by token for decode rows and drafts, and in blocks of rows for chunks.

For one head, with a [key, value] state S, a row does  S <- a S,  u = b (v - k S),  S <- S + k' u,  o = q S.
Within a block, let g[i] be the product of the decays a up to row i, and D[i, j] = g[i] / g[j]. Then the rows'
updates solve  (I + strictly_lower(b D K K')) U = b (V - g K S),  where S is the state before the block.
That inverse doesn't depend on S, so all blocks find theirs at once, and only the products run in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Batch
from kvrelay_kernels.triton.launch import Extent, launch, padded, tiles
from kvrelay_kernels.triton.rowwise import load_floats, norm_and_gate
from kvrelay_kernels.weights import DeltaRule

# With blocks of 32 rows, heads of 128 need more than a thread's 255 registers.
_BLOCK_ROWS, _VALUE_COLUMNS = 16, 32


def delta_rule(
    qkv: Tensor, rates: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, extent: Extent
) -> Tensor:
    out, columns = (
        torch.empty_like(gates, dtype=torch.float32),
        min(_VALUE_COLUMNS, padded(rule.value_dim, 16)),
    )
    inputs = (qkv, rates, rule.forget_scale, rule.forget_bias, batch.query_starts)
    memory = (states, states.stride(0), batch.state_sources, batch.state_targets, batch.positions, out)
    sizes = {
        "KEY_HEADS": rule.num_key_heads,
        "HEADS": rule.num_heads,
        "KEY_DIM": rule.key_dim,
        "VALUE_DIM": rule.value_dim,
        "KEYS": padded(rule.key_dim, 16),
    }
    heads = (rule.num_heads, tiles(rule.value_dim, columns))
    launch(_by_token, (extent.num_decoding, *heads), *inputs, *memory, batch.sizes, **sizes, VALUES=columns)
    if extent.num_chunks:
        # Three passes on tensor cores give nearly float32's precision, which a 16-bit model doesn't need.
        blocks = {"ROWS": _BLOCK_ROWS, "PRECISION": "tf32x3" if qkv.dtype == torch.float32 else "tf32"}
        mixing = (out.new_empty(len(out), rule.num_heads, 2, _BLOCK_ROWS), extent.num_decoding)
        grid = (extent.num_chunks, rule.num_heads, tiles(extent.longest_chunk, _BLOCK_ROWS))
        launch(_solve_blocks, grid, *inputs, *mixing, **sizes, **blocks)
        grid = (extent.num_chunks, *heads)
        launch(_by_block, grid, *inputs, *memory, *mixing, **sizes, **blocks, VALUES=columns)
    return norm_and_gate(out, gates, rule.norm, rule.eps, sigmoid=rule.sigmoid_gate)


@triton.jit
def _by_token(
    qkv, rates, forget_scale, forget_bias, query_starts, states, state_stride, sources, targets, positions,
    out, sizes,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(sizes):
        return
    first_row, end_row = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    cells, exists, column = _state_tile(states, head, KEY_DIM, VALUE_DIM, KEYS, VALUES)
    state = _first_state(cells, exists, state_stride, sources + sequence, positions + first_row)
    for at in range(first_row, end_row):
        row = tl.zeros([1, 1], tl.int64) + at
        query, key, values = _inputs(qkv, row, row >= 0, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, KEYS)
        write, log_decay = _rates(rates, forget_scale, forget_bias, row, row >= 0, head, HEADS)
        query, key = tl.reshape(query, [KEYS, 1]), tl.reshape(key, [KEYS, 1])
        state *= tl.exp(log_decay)
        error = load_floats(values + column, column < VALUE_DIM) - tl.sum(key * state, 0, keep_dims=True)
        state += key * (write * error)
        result = tl.sum(query * state, 0, keep_dims=True)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, result, column < VALUE_DIM)
        target = tl.load(targets + at).to(tl.int64)
        if target >= 0:
            tl.store(cells + target * state_stride, state, exists)


@triton.jit(do_not_specialize=["first_sequence"])
def _solve_blocks(
    qkv, rates, forget_scale, forget_bias, query_starts, mixing, first_sequence,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes each row's line of the inverse, and of lower(D Q K')."""
    sequence, head = first_sequence + tl.program_id(0), tl.program_id(1)
    first_row = tl.load(query_starts + sequence) + tl.program_id(2) * ROWS
    end_row = tl.load(query_starts + sequence + 1)
    if first_row >= end_row:
        return
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    row = first_row.to(tl.int64) + i
    queries, keys, _ = _inputs(qkv, row, row < end_row, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, KEYS)
    write, log_decay = _rates(rates, forget_scale, forget_bias, row, row < end_row, head, HEADS)
    # Summed from j on. A difference of two sums from 0 would lose a slow decay that follows a fast one.
    decay = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, log_decay, 0), 0)), 0)
    # Stored before the loop, so that the queries and keys hold no registers through it.
    lines = mixing + (row * HEADS + head) * (2 * ROWS) + j
    tl.store(lines + ROWS, decay * tl.dot(queries, tl.trans(keys), input_precision=PRECISION), row < end_row)
    overlap = write * decay * tl.dot(keys, tl.trans(keys), input_precision=PRECISION)

    # Given the inverses of the diagonal blocks of one size, this gives those of twice the size.
    inverse, size = (i == j).to(tl.float32), 1
    while size < ROWS:
        corners = tl.where((i // size == j // size + 1) & (j // size % 2 == 0), overlap, 0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision="tf32x3"), inverse, input_precision="tf32x3"
        )
        size *= 2
    tl.store(lines, inverse, row < end_row)


@triton.jit(do_not_specialize=["first_sequence"])
def _by_block(
    qkv, rates, forget_scale, forget_bias, query_starts, states, state_stride, sources, targets, positions,
    out, mixing, first_sequence,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    sequence, head = first_sequence + tl.program_id(0), tl.program_id(1)
    first_row, end_row = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    cells, exists, column = _state_tile(states, head, KEY_DIM, VALUE_DIM, KEYS, VALUES)
    state = _first_state(cells, exists, state_stride, sources + sequence, positions + first_row)
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    for first in range(first_row, end_row, ROWS):
        row = i.to(tl.int64) + first
        live = row < end_row
        queries, keys, values = _inputs(qkv, row, live, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, KEYS)
        write, log_decay = _rates(rates, forget_scale, forget_bias, row, live, head, HEADS)
        # Not a cumsum, which Triton 3.6 can't compile for a single column.
        kept = tl.exp(tl.sum(tl.where(j <= i, tl.trans(log_decay), 0), 1, keep_dims=True))
        lines = mixing + (row * HEADS + head) * (2 * ROWS) + j
        errors = load_floats(values + column, live & (column < VALUE_DIM))
        errors -= kept * tl.dot(keys, state, input_precision=PRECISION)
        updates = tl.dot(tl.load(lines, live, 0), write * errors, input_precision=PRECISION)
        result = kept * tl.dot(queries, state, input_precision=PRECISION)
        result = tl.dot(tl.load(lines + ROWS, live, 0), updates, result, input_precision=PRECISION)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, result, live & (column < VALUE_DIM))

        target = tl.load(targets + row, live, -1)
        saved = tl.max(tl.where(target >= 0, i, -1))
        while saved >= 0:
            own = tl.max(tl.where(i == saved, target, -1)).to(tl.int64)
            snapshot = _state_after(saved, state, keys, updates, log_decay, PRECISION)
            tl.store(cells + own * state_stride, snapshot, exists)
            saved = tl.max(tl.where((target >= 0) & (i < saved), i, -1))
        state = _state_after(ROWS - 1, state, keys, updates, log_decay, PRECISION)


@triton.jit
def _state_after(last, state, keys, updates, log_decay, PRECISION: tl.constexpr):
    i = tl.arange(0, keys.shape[0])[:, None]
    own = tl.where(i <= last, log_decay, 0)
    j = tl.arange(0, keys.shape[0])[None, :]
    since = tl.exp(tl.sum(tl.where(j > i, tl.trans(own), 0), 1, keep_dims=True))
    weighted = tl.where(i <= last, since * updates, 0)
    return tl.dot(tl.trans(keys), weighted, state * tl.exp(tl.sum(own)), input_precision=PRECISION)


@triton.jit
def _state_tile(
    states, head, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
):
    key, column = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    return (
        states + (head * KEY_DIM + key) * VALUE_DIM + column,
        (key < KEY_DIM) & (column < VALUE_DIM),
        column,
    )


@triton.jit
def _first_state(cells, exists, state_stride, source, position):
    state = tl.load(cells + tl.load(source).to(tl.int64) * state_stride, exists, 0)
    return tl.where(tl.load(position) > 0, state, 0)


@triton.jit
def _inputs(
    qkv, row, live, head,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """The rows' scaled queries and unit keys, and where their values start."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    own, column = qkv + row * (2 * KEY_WIDTH + HEADS * VALUE_DIM), tl.arange(0, KEYS)[None, :]
    at, mask = own + head // (HEADS // KEY_HEADS) * KEY_DIM + column, live & (column < KEY_DIM)
    queries, keys = _unit(load_floats(at, mask)), _unit(load_floats(at + KEY_WIDTH, mask))
    return queries / KEY_DIM**0.5, keys, own + 2 * KEY_WIDTH + head * VALUE_DIM


@triton.jit
def _unit(rows):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + 1e-6)


@triton.jit
def _rates(rates, forget_scale, forget_bias, row, live, head, HEADS: tl.constexpr):
    """How much each row writes, and the logarithm of its decay. A row past the end changes nothing."""
    at = rates + row * (2 * HEADS) + head
    forget = load_floats(at + HEADS, live) + tl.load(forget_bias + head)
    softplus = tl.where(forget > 20, forget, tl.log(1 + tl.exp(tl.minimum(forget, 20))))
    log_decay = -tl.load(forget_scale + head) * softplus
    return tl.where(live, tl.sigmoid(load_floats(at, live)), 0), tl.where(live, log_decay, 0)
