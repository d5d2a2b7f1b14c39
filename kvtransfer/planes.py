"""Names the stretches of a rank's memory in the same way on every rank of every pod, whatever its size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.device import Device
from pod_engine.execution.stores import Plane

Name = tuple[int, int, int]  # a plane, a row in it, and a part of the whole model's
Outline = Sequence[Sequence[int]]  # of each plane: address, first part, shape, and strides in bytes


@dataclass(frozen=True)
class Planes:
    """Those of one cache group. Each row and part of a plane is a strand of blocks: pages, or states."""

    planes: list[Plane]

    @property
    def tensors(self) -> list[Tensor]:
        return [plane.words for plane in self.planes]

    @property
    def num_strands(self) -> int:
        return sum(words.shape[0] * words.shape[1] for words in self.tensors)

    @property
    def block_bytes(self) -> int:
        return sum(words[:, :, 0].nbytes for words in self.tensors)

    def outline(
        self, *, from_end: bool = False, address_of: Callable[[Tensor], int] = Tensor.data_ptr
    ) -> Outline:
        """`from_end` is for blocks that count back from the end, as negative indices do."""
        return [
            [
                address_of(words) + from_end * 4 * words.shape[2] * words.stride(2),
                *(first, *words.shape, *(4 * stride for stride in words.stride()[:3])),
            ]
            for words, first in self.planes
        ]

    def arrays(self) -> dict[Name, NDArray[np.int32]]:
        """Each strand's blocks, in place. For planes on the CPU."""
        return {
            (plane, row, first + part): words[row, part].numpy()
            for plane, (words, first) in enumerate(self.planes)
            for row, part in np.ndindex(*words.shape[:2])
        }

    def like(self, num_blocks: int, device: Device) -> "Planes":
        """New planes of the same strands."""
        return Planes(
            [
                Plane(device.zeros((*words.shape[:2], num_blocks, words.shape[3]), torch.int32), first)
                for words, first in self.planes
            ]
        )

    def sums(self, blocks: Sequence[int]) -> Tensor:
        """Of each block's words, where the pools are."""
        starts, counts = stretches(blocks)
        bounds = list(zip(starts.tolist(), counts.tolist(), strict=True))
        by_plane = [
            torch.cat(
                [words.narrow(2, blocks[at], count).sum(3, dtype=torch.int32) for at, count in bounds], 2
            )
            for words in self.tensors
        ]
        return torch.cat([each.flatten() for each in by_plane])

    def checksums(self, sums: bytes, num_blocks: int) -> list[tuple[int, int]]:
        """A hash of those sums for each part."""
        unread, digests = np.frombuffer(sums, np.int32), dict[int, xxhash.xxh3_64]()
        for words, first in self.planes:
            rows, parts = words.shape[:2]
            own, unread = np.split(unread, [rows * parts * num_blocks])
            for part, values in enumerate(own.reshape(rows, parts, -1).swapaxes(0, 1), first):
                digests.setdefault(part, xxhash.xxh3_64()).update(values.tobytes())
        return [(part, digest.intdigest()) for part, digest in digests.items()]


def strands(outline: Outline) -> dict[Name, tuple[int, int, int]]:
    """Each one's address at block 0, the distance between its blocks, and their length."""
    return {
        (plane, row, first + part): (address + row * strides[0] + part * strides[1], strides[2], 4 * words)
        for plane, (address, first, rows, parts, _, words, *strides) in enumerate(outline)
        for row in range(rows)
        for part in range(parts)
    }


def stretches(*lists: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each stretch starts in which all these lists count up by one, and how long it is."""
    starts = np.flatnonzero(np.r_[True, (np.diff(lists) != 1).any(0)])
    return starts, np.diff(np.r_[starts, len(lists[0])])
