"""The draw that two models agree on most often: each token has a random wait of its own.

The token with the highest weight over its wait wins, which is the same as adding Gumbel noise to the logits.
An error in one token's weight then changes only that token's chance, where in a running sum it would shift
every later token's stretch.
"""

import numpy as np
from numpy.typing import NDArray


def race_draw(key: int) -> float:
    """What stands in a row of sampling settings for the race with this 32-bit key."""
    return -1.0 - key


def race_bits(key: int, token_ids: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = token_ids
    for _ in range(2):
        bits = bits + np.uint32(key)
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        bits ^= bits >> 16
    return bits


def race_waits(draw: float, vocab_size: int) -> NDArray[np.float64]:
    """Each token's, from the exponential distribution."""
    bits = race_bits(int(-1 - draw), np.arange(vocab_size, dtype=np.uint32))
    return -np.log1p(-(bits + 0.5) / 2**32)
