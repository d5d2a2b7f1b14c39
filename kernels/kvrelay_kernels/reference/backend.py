"""The reference back end's weights, KV pool and sampling."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.fused import Uniform, Weight, unpacked
from kvrelay_kernels.host_backend import Compiled, HostBackend
from kvrelay_kernels.interface import Ops
from kvrelay_kernels.kv_pool import HostPool, KVPool, KVShape
from kvrelay_kernels.packed import Packed
from kvrelay_kernels.race import race_waits
from kvrelay_kernels.reference.ops import ReferenceOps
from kvrelay_kernels.weights import Matrix, MatrixPart


class ReferencePool(HostPool):
    """Storage is [layers, slots, 2, heads, one head]."""

    def _read_kv(self, slots: NDArray[np.int32]) -> Tensor:
        return self.storage[:, torch.tensor(slots)].transpose(0, 1).contiguous()

    def _write_kv(self, slots: NDArray[np.int32], rows: Tensor) -> None:
        self.storage[:, torch.tensor(slots)] = rows.transpose(0, 1)


class ReferenceBackend(HostBackend):
    description = "reference kernels"

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        def make_part(part: Uniform, bias: Tensor | None) -> MatrixPart:
            bias = None if bias is None else bias.to(torch.float32, copy=True)
            format, order = (part.format, part.order) if isinstance(part, Packed) else (None, None)
            rounds_inputs = bool(format and not format.float_codes and not exact)
            return MatrixPart(unpacked(part).clone(), bias, part.shape[-2], format, order, rounds_inputs)

        return Matrix.of(weight, bias, gated, make_part)

    def kv_pool(self, shape: KVShape, num_slots: int) -> KVPool:
        return ReferencePool(shape, (shape.num_layers, num_slots, *shape.dims[1:]), num_slots, self.device)

    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> Compiled:
        return lambda num_rows, *, stores_only=False: forward(ReferenceOps(num_rows))

    def sample(self, logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
        rows = zip(logits, settings.tolist(), strict=True)
        return torch.tensor([_sample_row(row, *values) for row, values in rows])

    def score(self, logits: Tensor, token_ids: Tensor | list[int], num_top: int) -> tuple[Tensor, Tensor]:
        top = logits.argsort(dim=1, descending=True, stable=True)[:, :num_top]
        ids = torch.cat([torch.as_tensor(token_ids).clamp(min=0)[:, None], top], dim=1)
        return ids, logits.log_softmax(1).gather(1, ids)


def _sample_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    ranked, order = logits.sort(descending=True)
    if 0 < top_k < len(logits):
        weights[logits < ranked[int(top_k) - 1]] = 0
    if top_p < 1:
        mass = weights[order].cumsum(0)
        weights[logits < ranked[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < min_p] = 0
    if uniform < 0:
        return int((weights / torch.from_numpy(race_waits(uniform, len(weights)))).argmax())
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, uniform * mass[-1], right=True))
