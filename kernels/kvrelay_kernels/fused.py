"""Puts weights together: projections into one product, whatever their formats, and experts into a stack."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from kvrelay_kernels.packed import Index, Packed

Uniform: TypeAlias = Tensor | Packed


@dataclass(frozen=True)
class Mixed:
    """A weight whose rows are those of its parts, which differ in format."""

    parts: tuple[Uniform, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, _, inputs = self.parts[0].shape
        return (*stack, sum(part.shape[-2] for part in self.parts), inputs)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Index) -> "Weight":
        """Of one matrix."""
        sizes = torch.tensor([len(part) for part in self.parts])
        own_rows = torch.cat([torch.arange(len(part)) for part in self.parts])[rows]
        owners, counts = torch.unique_consecutive(torch.repeat_interleave(sizes)[rows], return_counts=True)
        runs = zip(owners.tolist(), torch.split(own_rows, counts.tolist()), strict=True)
        return join_rows([self.parts[owner][run] for owner, run in runs])


Weight: TypeAlias = Uniform | Mixed


def parts_of(weight: Weight) -> tuple[Uniform, ...]:
    return weight.parts if isinstance(weight, Mixed) else (weight,)


def unpacked(weight: Weight) -> Tensor:
    parts = [part.unpacked() if isinstance(part, Packed) else part.float() for part in parts_of(weight)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -2)


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Of matrices, or of each matrix in stacks."""
    runs: list[list[Uniform]] = []
    for part in itertools.chain.from_iterable(map(parts_of, weights)):
        if runs and _format(runs[-1][0]) == _format(part) and _has_same_order(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return _from_parts([_concatenate(run, -2) for run in runs])


def can_stack(weights: Sequence[Weight]) -> bool:
    return len({tuple((_format(part), part.shape) for part in parts_of(each)) for each in weights}) == 1


def stack(weights: Sequence[Weight]) -> Weight:
    stacks = []
    for matrices in zip(*map(parts_of, weights), strict=True):
        whole = _concatenate([matrix[None] for matrix in matrices], 0)
        orders = [_order(matrix) for matrix in matrices]
        if isinstance(whole, Packed) and any(order is not None for order in orders):
            plain = torch.arange(whole.inputs, dtype=torch.int32)
            whole = replace(whole, order=torch.stack([plain if each is None else each for each in orders]))
        stacks.append(whole)
    return _from_parts(stacks)


def _from_parts(parts: Sequence[Uniform]) -> Weight:
    return parts[0] if len(parts) == 1 else Mixed(tuple(parts))


def _format(part: Uniform) -> object:
    return part.format if isinstance(part, Packed) else None


def _order(part: Uniform) -> Tensor | None:
    return part.order if isinstance(part, Packed) else None


def _has_same_order(one: Uniform, other: Uniform) -> bool:
    first, second = _order(one), _order(other)
    return first is second if first is None or second is None else torch.equal(first, second)


def _concatenate(parts: Sequence[Uniform], dim: int) -> Uniform:
    if len(parts) == 1:
        return parts[0]
    if packed := [part for part in parts if isinstance(part, Packed)]:
        return packed[0].with_fields(lambda name, _: torch.cat([part.fields[name] for part in packed], dim))
    return torch.cat([part for part in parts if isinstance(part, Tensor)], dim)
