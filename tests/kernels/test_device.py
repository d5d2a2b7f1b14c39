"""What can be shown of the GPU's calls with torch.cuda mocked."""

import subprocess
import sys

# NCCL is closed when torch's modules are torn down, as `Communicator` is here.
PROGRAM = """
import os
from unittest import mock
import torch
from kvrelay_kernels.device import Gpu

class Communicator:
    def __del__(self, write=os.write):
        write(1, b"closed ")

communicator = Communicator()
with mock.patch.object(torch, "cuda", mock.MagicMock()) as cuda:
    cuda.CUDAGraph = lambda: mock.Mock(reset=lambda write=os.write: write(1, b"released "))
    gpu = Gpu(0)
    for _ in range(2):
        gpu.capture(lambda: None)
os.write(1, b"served ")
"""


def test_graphs_are_kept_until_exit_and_released_before_nccl_closes():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["served", "released", "released", "closed"]
