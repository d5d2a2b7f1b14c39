"""Sees a rank's pools as blocks that have the same names on every rank of every pod, whatever its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_core.errors import SetupError
from kvrelay_kernels.device import Device
from pod_engine.models.parts import ForwardContext
from pod_engine.ranks.spread import Spread

Kind = Literal["pages", "state"]
Name = tuple[int, int, int]  # a plane, a layer in it, and a head of the whole model
COMMON = -1  # in place of a head, for what every rank holds

Outline = Sequence[Sequence[int]]  # of each plane: address, first head, shape, and strides in bytes


@dataclass(frozen=True)
class Planes:
    """Each is [layers, heads, places, one block] in 32-bit words. A place is a page or a state."""

    tensors: list[Tensor]
    first_heads: list[int]

    def outline(self, *, from_end: bool = False) -> Outline:
        """`from_end` is for places that count back from the end, as negative indices do."""
        return [
            [
                tensor.data_ptr() + from_end * 4 * tensor.shape[2] * tensor.stride(2),
                *(first, *tensor.shape, *(4 * stride for stride in tensor.stride()[:3])),
            ]
            for tensor, first in zip(self.tensors, self.first_heads, strict=True)
        ]

    def like(self, num_places: int, device: Device) -> "Planes":
        """New planes of the same blocks."""
        shapes = [(*each.shape[:2], num_places, each.shape[3]) for each in self.tensors]
        return Planes([device.zeros(shape, torch.int32) for shape in shapes], self.first_heads)

    def sums(self, places: Sequence[int]) -> Tensor:
        """Of each block's words, where the pools are."""
        starts, counts = stretches(places)
        bounds = list(zip(starts.tolist(), counts.tolist(), strict=True))
        by_plane = [
            torch.cat(
                [plane.narrow(2, places[at], count).sum(3, dtype=torch.int32) for at, count in bounds], 2
            )
            for plane in self.tensors
        ]
        return torch.cat([each.flatten() for each in by_plane])

    def checksums(self, sums: bytes, num_places: int) -> list[tuple[int, int]]:
        """A hash of those sums for each head."""
        unread, digests = np.frombuffer(sums, np.int32), dict[int, xxhash.xxh3_64]()
        for plane, first in zip(self.tensors, self.first_heads, strict=True):
            layers, heads = plane.shape[:2]
            own, unread = np.split(unread, [layers * heads * num_places])
            for head, values in enumerate(own.reshape(layers, heads, -1).swapaxes(0, 1), first):
                digests.setdefault(head, xxhash.xxh3_64()).update(values.tobytes())
        return [(head, digest.intdigest()) for head, digest in digests.items()]


def planes_of(memory: ForwardContext, spread: Spread, rank: int) -> dict[Kind, Planes]:
    page_size, index_keys = memory.batch.page_size, memory.pool.index_keys
    if (kv := memory.pool.pages(page_size)) is None:
        raise SetupError(
            "--transfer nixl needs Triton kernels, or native ones and a --page-size of whole 16s"
        )
    pages, state = Planes([kv.view(torch.int32)], [spread.kv_heads[rank].start]), Planes([], [])
    if index_keys.numel():
        pages.tensors.append(index_keys.view(len(index_keys), 1, kv.shape[2], -1).view(torch.int32))
        pages.first_heads.append(COMMON)
    for field in spread.state_fields:
        heads = spread.state_heads[rank] if field.by_head else range(COMMON, COMMON + 1)
        columns = memory.states.view(torch.int32).narrow(1, field.start, len(heads) * field.width)
        state.tensors.append(columns.view(len(columns), len(heads), -1).transpose(0, 1)[None])
        state.first_heads.append(heads.start)
    return {"pages": pages, "state": state}


def blocks(outline: Outline) -> dict[Name, tuple[int, int, int]]:
    """Each one's address at place 0, the distance between its places, and its length."""
    return {
        (plane, layer, first + head): (
            address + layer * strides[0] + head * strides[1],
            strides[2],
            4 * words,
        )
        for plane, (address, first, layers, heads, _, words, *strides) in enumerate(outline)
        for layer in range(layers)
        for head in range(heads)
    }


def stretches(*lists: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each stretch starts in which all these lists count up by one, and how long it is."""
    starts = np.flatnonzero(np.r_[True, (np.diff(lists) != 1).any(0)])
    return starts, np.diff(np.r_[starts, len(lists[0])])
