"""One layer's worth of the latent ops, on any back end: a window, compressed entries and their selection."""

from dataclasses import dataclass

import torch

from kvrelay_kernels.interface import Entries
from kvrelay_kernels.weights import AttentionParams, Compressor, LatentRope
from support.batches import make_batch

MAX_TOKENS = 640


@dataclass(frozen=True)
class Shape:
    num_heads: int
    dim: int
    value_dim: int
    window: int | None = None
    ratio: int = 0
    num_chosen: int = 0  # with any, entries overlap
    interleaved: bool = True


class LatentLayer:
    """Each row's inputs follow from its sequence and position. Unwritten slots and states hold NaN."""

    def __init__(self, shape, dtype, put=lambda value: value):
        torch.manual_seed(0)
        self.shape, dim, width = shape, shape.dim, shape.dim * (2 if shape.num_chosen else 1)
        widths = (shape.num_heads * dim, dim, 2 * width, 3 * dim, 3)
        self._inputs = [torch.randn(2, MAX_TOKENS, each).to(dtype).float() for each in widths]
        self._page_size = max(8, shape.ratio)
        self._pages = torch.randperm(2 * MAX_TOKENS // self._page_size).view(2, -1)
        angles = torch.rand(MAX_TOKENS, 3) * 6
        rotation, norm = torch.stack([angles.cos(), angles.sin()], 1), 1 + torch.rand(shape.value_dim)
        self._rope = put(LatentRope(rotation, norm, 1e-5, shape.interleaved))
        self._back = put(LatentRope(rotation, backward=True))
        self._compressor = put(Compressor(torch.randn(shape.ratio, width), dim))
        self._params = put(AttentionParams(0.3 * dim**-0.5, shape.window, torch.randn(shape.num_heads)))
        self._latents, self._entries = (
            put(torch.full((2 * MAX_TOKENS, -(-dim // ratio)), torch.nan, dtype=dtype))
            for ratio in (1, shape.ratio or 1)
        )
        self._states = put(torch.full((4, 3 * width), torch.nan))

    def batch(self, spans, turn):
        """With the rows' inputs."""
        rows = [
            torch.cat([each[sequence, start:end] for sequence, start, end in spans]) for each in self._inputs
        ]
        return make_batch(spans, turn, self._pages, self._page_size), rows

    def store(self, ops, batch, rows):
        shape, compressed = self.shape, None
        ops.store_entries(rows[1], self._rope, latents := Entries(self._latents, batch, shape.dim))
        if shape.ratio:
            pooled = ops.compress(rows[2], self._compressor, self._states, batch)
            ops.store_entries(
                pooled, self._rope, compressed := Entries(self._entries, batch, shape.dim, shape.ratio)
            )
        return latents, compressed

    def forward(self, ops, batch, rows):
        shape, (latents, compressed), selection = self.shape, self.store(ops, batch, rows), None
        if shape.num_chosen:
            selection = ops.select_entries(*rows[3:], self._back, compressed, shape.num_chosen)
        queries = ops.turn_heads(rows[0], self._rope, shape.dim, batch)
        heads = ops.latent_attention(queries, latents, shape.value_dim, self._params, compressed, selection)
        return ops.turn_heads(heads, self._back, shape.value_dim, batch)
