"""Edits rows of logits, draws a token from each, and scores tokens. One program takes one row."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.threshold import highest_cut

_EDIT_TILE = 1024


def edit(logits: Tensor, cells: Tensor, penalties: Tensor, addends: Tensor) -> None:
    """No cell may come twice."""
    grid = (tiles(len(cells), _EDIT_TILE),)
    launch(_edit, grid, logits, cells, penalties, addends, len(cells), TILE=_EDIT_TILE)


@triton.jit(do_not_specialize=["count"])
def _edit(logits, cells, penalties, addends, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = at < count
    cell, penalty = logits + tl.load(cells + at, live, 0), tl.load(penalties + at, live, 1)
    value = tl.load(cell, live, 0)
    tl.store(
        cell, tl.where(value > 0, value / penalty, value * penalty) + tl.load(addends + at, live, 0), live
    )


def forbid(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    """`allowed` has a bit for each token of each of these rows, lowest first."""
    grid = (len(rows), tiles(logits.shape[1], _EDIT_TILE))
    launch(_forbid, grid, logits, rows, allowed, VOCAB=logits.shape[1], TILE=_EDIT_TILE)


@triton.jit
def _forbid(logits, rows, allowed, VOCAB: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    byte = tl.load(allowed + tl.program_id(0) * ((VOCAB + 7) // 8) + token // 8, token < VOCAB, 0)
    row = logits + tl.load(rows + tl.program_id(0)).to(tl.int64) * VOCAB
    tl.store(row + token, -float("inf"), (token < VOCAB) & ((byte.to(tl.int32) >> token % 8) & 1 == 0))


def _row_sizes(logits: Tensor) -> dict[str, int]:
    block = min(8192, padded(logits.shape[1], 128))
    return {"VOCAB": logits.shape[1], "BLOCK": block, "num_warps": max(1, block // 512)}


def sample(logits: Tensor, settings: Tensor, token_ids: Tensor) -> None:
    launch(_sample, (len(logits),), logits, settings, token_ids, **_row_sizes(logits))


@triton.jit
def _sample(logits, settings, token_ids, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    temperature = tl.load(settings + 5 * row)
    peak, token = _best_after(logits, float("inf"), -1, VOCAB, BLOCK)
    if (token < 0) | (tl.abs(peak) == float("inf")):
        token = -1
    elif temperature != 0:
        sharpness = tl.minimum(1 / temperature, 1e30).to(tl.float32)
        top_k, top_p = tl.load(settings + 5 * row + 1), tl.load(settings + 5 * row + 2)
        min_p = tl.load(settings + 5 * row + 3).to(tl.float32)
        cut = peak - float("inf")
        if (top_k > 0) & (top_k < VOCAB):
            cut = highest_cut(logits, VOCAB, top_k.to(tl.float32), None, None, BLOCK)
        if top_p < 1:
            wanted = top_p * _mass(logits, peak, sharpness, cut, 0.0, VOCAB, BLOCK)
            # However little is wanted, the best token is kept, and it weighs 1.
            wanted = tl.maximum(wanted, 1).to(tl.float32)
            cut = tl.maximum(cut, highest_cut(logits, VOCAB, wanted, peak, sharpness, BLOCK))
        draw = tl.load(settings + 5 * row + 4)
        if draw < 0:
            key = (-1 - draw).to(tl.int64).to(tl.uint32)
            token = _race(logits, peak, sharpness, cut, min_p, key, VOCAB, BLOCK)
        else:
            left = draw * _mass(logits, peak, sharpness, cut, min_p, VOCAB, BLOCK)
            token = _draw(logits, peak, sharpness, cut, min_p, left, VOCAB, BLOCK)
    tl.store(token_ids + row, token)


@triton.jit
def _best_after(logits, last_value, last_token, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The next in the order of falling value and then rising id. Its id is -1 if the row has a NaN."""
    best, owner = tl.full([BLOCK], -float("inf"), tl.float32), tl.full([BLOCK], VOCAB, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        value = tl.load(logits + token, token < VOCAB, -float("inf"))
        later = (value < last_value) | ((value == last_value) & (token > last_token))
        better = later & (token < VOCAB) & ((value > best) | (owner == VOCAB))
        owner = tl.where((value != value) | (owner < 0), -1, tl.where(better, token, owner))
        best = tl.where(better, value, best)
    peak = tl.max(best)
    return peak, tl.min(tl.where((best == peak) | (owner < 0), owner, VOCAB))


@triton.jit
def _weights(logits, token, peak, sharpness, cut, min_p, VOCAB: tl.constexpr):
    value = tl.load(logits + token, token < VOCAB, -float("inf"))
    weight = tl.exp((value - peak) * sharpness)
    return tl.where((value < cut) | (weight < min_p), 0, weight)


@triton.jit
def _mass(logits, peak, sharpness, cut, min_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        total += _weights(logits, first + tl.arange(0, BLOCK), peak, sharpness, cut, min_p, VOCAB)
    return tl.sum(total.to(tl.float64))


@triton.jit
def _draw(logits, peak, sharpness, cut, min_p, left, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The last token with any weight before which the running sum is at most `left`."""
    block, left_in_block = 0, left
    for first in range(0, VOCAB, BLOCK):
        weights = _weights(logits, first + tl.arange(0, BLOCK), peak, sharpness, cut, min_p, VOCAB)
        total = tl.sum(weights.to(tl.float64))
        if (total > 0) & (left >= 0):
            block, left_in_block = first, left
        left -= total
    token = block + tl.arange(0, BLOCK)
    own = _weights(logits, token, peak, sharpness, cut, min_p, VOCAB).to(tl.float64)
    drawn = tl.max(tl.where((own > 0) & (tl.cumsum(own) - own <= left_in_block), token, -1))
    return tl.maximum(drawn, tl.min(tl.where(own > 0, token, VOCAB)))  # the sum before the first may round up


@triton.jit
def _race(logits, peak, sharpness, cut, min_p, key, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """As in race.py."""
    best, owner = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], VOCAB, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        bits = token.to(tl.uint32)
        for _ in tl.static_range(2):
            bits += key
            bits = (bits ^ (bits >> 16)) * tl.full([BLOCK], 0x7FEB352D, tl.uint32)
            bits = (bits ^ (bits >> 15)) * tl.full([BLOCK], 0x846CA68B, tl.uint32)
            bits ^= bits >> 16
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        wait = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
        speed = _weights(logits, token, peak, sharpness, cut, min_p, VOCAB) / wait
        owner, best = tl.where(speed > best, token, owner), tl.maximum(speed, best)
    return tl.min(tl.where(best == tl.max(best), owner, VOCAB))


def score(logits: Tensor, token_ids: Tensor, ids: Tensor, logprobs: Tensor) -> None:
    launch(_score, (len(logits),), logits, token_ids, ids, logprobs, ids.shape[1], **_row_sizes(logits))


@triton.jit(do_not_specialize=["width"])
def _score(logits, token_ids, ids, logprobs, width, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    peak, token = _best_after(logits, float("inf"), -1, VOCAB, BLOCK)
    log_total = tl.log(_mass(logits, peak, 1.0, -float("inf"), 0.0, VOCAB, BLOCK).to(tl.float32))
    given = tl.maximum(tl.load(token_ids + row), 0)
    tl.store(ids + row * width, given)
    tl.store(logprobs + row * width, tl.load(logits + given) - peak - log_total)
    value = peak
    for rank in range(1, width):
        tl.store(ids + row * width + rank, tl.maximum(token, 0))
        tl.store(logprobs + row * width + rank, value - peak - log_total)
        value, token = _best_after(logits, value, token, VOCAB, BLOCK)
