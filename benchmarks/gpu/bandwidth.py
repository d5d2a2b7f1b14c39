"""The card's memory bandwidth, which the decode targets are shares of."""

import time

import torch

from benchmarks.gpu.shapes import Sizes


def copy_bandwidth(sizes: Sizes) -> float:
    """Bytes read and written, a second. It keeps no memory."""
    source, target = torch.zeros((2, sizes.copy_bytes), dtype=torch.uint8, device=sizes.device)
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        for _ in range(sizes.repeats):
            target.copy_(source)
        target[0].item()  # waits for the copies
    seconds = time.perf_counter() - started
    del source, target
    torch.cuda.empty_cache()
    return 2 * sizes.copy_bytes * sizes.repeats / seconds
