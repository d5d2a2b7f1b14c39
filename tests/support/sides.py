"""Runs the same ops on the Triton back end and on the reference. Triton uses the GPU if there is one."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from kvrelay_kernels.device import Device, Gpu
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.reference.ops import ReferenceOps
from kvrelay_kernels.triton.backend import TritonBackend
from kvrelay_kernels.triton.ops import TritonOps
from kvrelay_kernels.triton.staging import Staging
from support.batches import make_batch

HAS_GPU = torch.cuda.is_available()
DEVICE_NAME = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
# The interpreter's bfloat16 products are garbage.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def make_device():
    return Gpu(0) if HAS_GPU else Device()


class ReferenceSide:
    def __init__(self, dtype):
        self.dtype, self.backend = dtype, ReferenceBackend()

    def put(self, value):
        """A copy on this side's device, also of each tensor in a dataclass."""
        if is_dataclass(value):
            return replace(
                value, **{each.name: self.put(getattr(value, each.name)) for each in fields(value)}
            )
        return value.to(self.backend.device.torch, copy=True) if isinstance(value, torch.Tensor) else value

    def activation(self, x):
        return self.put(x.to(self.dtype).float())

    def ops(self, batch, num_decoding=0):
        return ReferenceOps(len(batch.positions)), batch

    def rows(self, count):
        return self.ops(make_batch([(0, 0, count)]))[0]


class TritonSide(ReferenceSide):
    def __init__(self, dtype):
        self.dtype, self.backend, self.port = dtype, TritonBackend(make_device()), None

    def activation(self, x):
        return self.put(x.to(self.dtype))

    def ops(self, batch, num_decoding=0):
        """The first so many sequences take the decode kernels. None is all, with a graph's loose bounds."""
        reach = len(batch.ngram_context) // int(batch.sizes[0])
        staging = Staging(self.backend.device, batch, reach)
        batch, extent = staging.pack(len(batch.positions), num_decoding)
        staging.upload(())
        return TritonOps(self.dtype, extent, self.port), batch


def assert_sides_agree(dtype, run):
    """`run` takes a side, and returns tensors."""
    results = []
    for side in (TritonSide(dtype), ReferenceSide(dtype)):
        torch.manual_seed(0)
        results.append([tensor.cpu().float() for tensor in run(side)])
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype], equal_nan=True)
