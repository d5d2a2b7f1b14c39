"""Chooses each row's experts and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.interface import Routes, RouteStore
from kvrelay_kernels.triton.launch import launch, padded, tiles
from kvrelay_kernels.triton.rowwise import load_floats
from kvrelay_kernels.weights import Routing

_LOWEST = tl.constexpr(-1e30)  # the score of an expert that may be chosen, but has no number


def route(logits: Tensor, routing: Routing, token_ids: Tensor | None, store: RouteStore | None) -> Routes:
    shape, columns = (len(logits), routing.top_k), padded(logits.shape[1])
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32))
    rows = max(1, 512 // columns)
    launch(
        _route,
        (tiles(len(logits), rows),),
        *(logits, routing.bias, routing.scales, routes.chosen, routes.weights, len(logits)),
        *((None, None) if routing.table is None else (routing.table, token_ids)),
        *((store.pool, store.batch.slots) if store else (None, None)),
        POOL_STRIDE=store.pool.stride(0) if store else 0,
        SLOT_STRIDE=store.batch.slots.stride(0) if store else 0,
        EXPERTS=logits.shape[1],
        TOP_K=routing.top_k,
        NORMALIZE=routing.normalize,
        SCORE=routing.score,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        ROWS=rows,
        COLUMNS=columns,
    )
    return routes


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["pool", "slots"])
def _route(
    logits, bias, scales, chosen, weights, num_rows, table, token_ids, pool, slots,
    POOL_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, SCORE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row of NaN still chooses real experts, and its weights are NaN."""
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live = (row < num_rows) & (expert < EXPERTS)
    values = tl.where(expert < EXPERTS, load_floats(logits + row * EXPERTS + expert, live), -float("inf"))
    if SCORE == "sigmoid":
        chances = tl.sigmoid(values)
    elif SCORE == "sqrtsoftplus":
        small = tl.exp(-tl.abs(values))  # 1 + small loses most of a tiny one
        chances = tl.sqrt(
            tl.maximum(values, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
        )
    else:
        chances = tl.exp(values - tl.max(values, 1, keep_dims=True))
        chances /= tl.sum(chances, 1, keep_dims=True)
    if pool is not None:
        slot = tl.load(slots + row * SLOT_STRIDE, row < num_rows, -1)
        kept = pool + slot.to(tl.int64) * POOL_STRIDE
    if table is not None:
        own = table + tl.load(token_ids + row, row < num_rows, 0) * TOP_K
        if pool is not None:
            for rank in range(TOP_K):
                tl.store(kept + rank, tl.load(own + rank), slot >= 0)
        _weigh_listed(chances, own, scales, chosen, weights, row, row < num_rows, expert, TOP_K, NORMALIZE)
        return
    scores = chances
    if bias is not None:
        scores += tl.load(bias + expert, expert < EXPERTS, 0)
    scores = tl.where(expert < EXPERTS, tl.where(scores == scores, scores, _LOWEST), -float("inf"))
    if TOP_GROUPS < GROUPS:
        scores = _keep_best_groups(scores, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    ranks = tl.full([ROWS, COLUMNS], -1, tl.int32)
    for rank in range(TOP_K):
        is_best = expert == tl.argmax(scores, 1, keep_dims=True)
        ranks, scores = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), scores)
    if NORMALIZE:
        chances /= tl.sum(tl.where(ranks >= 0, chances, 0), 1, keep_dims=True) + 1e-20
    if scales is not None:
        chances *= tl.load(scales + expert, expert < EXPERTS, 0)
    choice, live = row * TOP_K + ranks, live & (ranks >= 0)
    tl.store(chosen + choice, expert, live)
    tl.store(weights + choice, chances, live)
    if pool is not None:
        tl.store(kept + ranks, expert, live & (slot >= 0))


@triton.jit
def _weigh_listed(
    chances, listed, scales, chosen, weights, row, live, expert, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr
):
    """A table may list an expert twice."""
    if NORMALIZE:
        total = tl.zeros(row.shape, tl.float32)
        for rank in range(TOP_K):
            total += tl.sum(tl.where(expert == tl.load(listed + rank), chances, 0), 1, keep_dims=True)
        chances /= total + 1e-20
    for rank in range(TOP_K):
        own = tl.load(listed + rank)
        weight = tl.sum(tl.where(expert == own, chances, 0), 1, keep_dims=True)
        if scales is not None:
            weight *= tl.load(scales + own)
        tl.store(chosen + row * TOP_K + rank, own, live)
        tl.store(weights + row * TOP_K + rank, weight, live)


@triton.jit
def _keep_best_groups(scores, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Every expert takes its group's score, which is the sum of the group's best two."""
    group_scores = tl.full(scores.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(expert // SIZE == group, scores, -float("inf"))
        others = tl.where(expert == tl.argmax(own, 1, keep_dims=True), -float("inf"), own)
        best_two = tl.max(own, 1, keep_dims=True) + tl.max(others, 1, keep_dims=True)
        group_scores = tl.where(expert // SIZE == group, best_two, group_scores)
    for _ in range(TOP_GROUPS):
        is_best = expert // SIZE == tl.argmax(group_scores, 1, keep_dims=True) // SIZE
        group_scores = tl.where(is_best, -float("inf"), group_scores)
    return tl.where(group_scores == -float("inf"), scores, -float("inf"))
