"""Finds where to cut a row so that its highest values weigh enough, without sorting it."""

import triton
import triton.language as tl


@triton.jit
def highest_cut(values, count, wanted, peak, sharpness, BLOCK: tl.constexpr):
    """The highest float such that the values from it up weigh at least `wanted`.

    A value weighs exp((value - peak) * sharpness), or 1 if `peak` is None. Each pass settles two of its bits.
    """
    rank = tl.zeros([], tl.int64)
    for step in range(16):
        unit = tl.full([], 1, tl.int64) << (30 - 2 * step)
        low, middle, high = _float_at(rank + unit), _float_at(rank + 2 * unit), _float_at(rank + 3 * unit)
        from_low = tl.zeros([BLOCK], tl.float32)
        from_middle, from_high = from_low, from_low
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            value = tl.load(values + at, at < count, -float("inf"))
            weight = (at < count).to(tl.float32)
            if peak is not None:
                weight = tl.exp((value - peak) * sharpness)
            from_low += tl.where(value >= low, weight, 0)
            from_middle += tl.where(value >= middle, weight, 0)
            from_high += tl.where(value >= high, weight, 0)
        enough = (tl.sum(from_low) >= wanted).to(tl.int64) + (tl.sum(from_middle) >= wanted).to(tl.int64)
        rank += unit * (enough + (tl.sum(from_high) >= wanted).to(tl.int64))
    return _float_at(rank)


@triton.jit
def _float_at(rank):
    """The floats in order have ranks below 2**32. Those under minus infinity's count as it."""
    rank = tl.maximum(rank, 0x7FFFFF) - 2**31
    return tl.where(rank >= 0, rank, rank ^ 0x7FFFFFFF).to(tl.int32).to(tl.float32, bitcast=True)
