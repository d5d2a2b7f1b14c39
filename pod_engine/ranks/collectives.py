"""What a pod's ranks compute together, through torch.distributed: gloo on CPUs, and NCCL on GPUs."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks, path_of

_TIMEOUT = timedelta(hours=1)  # the pod's own watches end a stalled step long before


class Collectives:
    """Every rank makes one at the same point, and then the same calls in the same order."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._num_ranks = ranks.count
        self._is_gpu = device.type == "cuda"
        # The file is never closed: a store opens it again, by this path, when it is destroyed.
        path = ranks.decide(lambda: path_of(os.memfd_create("kvrelay")))
        store = distributed.FileStore(path, -1)  # type: ignore[attr-defined]
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # ranks share a machine
        self._group: Any
        if self._is_gpu:
            distributed.init_process_group(
                "nccl", store=store, rank=ranks.rank, world_size=ranks.count, device_id=device
            )
            self._group = distributed.group.WORLD
        else:
            self._group = distributed.ProcessGroupGloo(store, ranks.rank, ranks.count, _TIMEOUT)

    def all_reduce(self, x: Tensor) -> None:
        """In place. gloo's own sum adds in an order that depends on a row's place in the batch."""
        if self._is_gpu:
            _wait(self._group.allreduce([x]))
            return
        first, second, *others = self._gather(x)
        torch.add(first, second, out=x)
        for other in others:
            x += other

    def broadcast(self, x: Tensor) -> None:
        """From rank 0, in place."""
        _wait(self._group.broadcast([x]))

    def join_logits(self, widths: list[int], own: Tensor) -> Tensor:
        """`widths` are the ranks' shares of the vocabulary."""
        parts = self._gather(functional.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self._num_ranks, *x.shape))
        _wait(self._group.allgather([parts], [x]))
        return parts


def _wait(work: Any) -> None:
    """On a GPU it is the stream that waits."""
    try:
        work.wait()
    except RuntimeError as error:
        raise SetupError(f"a rank of this pod is gone: {error}") from None
