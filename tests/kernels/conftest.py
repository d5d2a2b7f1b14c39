import pytest
import torch

from kvrelay_kernels.native import _core


@pytest.fixture(params=_core.supported_isas())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param
