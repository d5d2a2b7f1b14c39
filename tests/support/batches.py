"""Staging buffers for calling kernels directly."""

import itertools

import torch

from kvrelay_kernels.interface import Batch


def make_batch(spans, turn=0, pages=None, page_size=1):
    """Spans are (sequence, start, end). Sequence s has the states 2s and 2s + 1, and turns alternate."""
    positions = [torch.arange(start, end) for _, start, end in spans]
    sequences = torch.tensor([sequence for sequence, *_ in spans])
    pages = (
        torch.zeros(len(spans), max(end for *_, end in spans), dtype=torch.long)
        if pages is None
        else pages[sequences]
    )
    starts = torch.tensor([0, *itertools.accumulate(map(len, positions))])
    slots = [
        row[at // page_size] * page_size + at % page_size for row, at in zip(pages, positions, strict=True)
    ]
    targets = torch.full((starts[-1],), -1)
    targets[starts[1:] - 1] = 2 * sequences + (turn + 1) % 2
    tensors = {
        "sizes": torch.tensor(pages.shape),
        "token_ids": torch.cat(positions),
        "positions": torch.cat(positions),
        "slots": torch.cat(slots),
        "query_starts": starts,
        "block_table": pages.flatten(),
        "state_sources": 2 * sequences + turn % 2,
        "state_targets": targets,
        "ngram_context": torch.zeros(0),
    }
    return Batch(**{name: tensor.int() for name, tensor in tensors.items()}, page_size=page_size)
