# The extension module that csrc/bindings.cpp defines.

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.interface import Batch

STRIP: int
PANEL: int

def supported_isas() -> list[str]: ...
def read_slots(storage: Tensor, slots: NDArray[np.int32], rows: Tensor) -> None: ...
def write_slots(storage: Tensor, slots: NDArray[np.int32], rows: Tensor) -> None: ...

class Runtime:
    def __init__(self, isa: str, num_threads: int) -> None: ...
    def sample(
        self, logits: NDArray[np.float32], settings: NDArray[np.float64], token_ids: NDArray[np.int32]
    ) -> None: ...
    def score(
        self, logits: NDArray[np.float32], token_ids: NDArray[np.int32], logprobs: NDArray[np.float32]
    ) -> None: ...

class Program:
    def __init__(self, runtime: Runtime, max_rows: int) -> None: ...
    def embed(self, table: Tensor, vocab_size: int, token_ids: Tensor, out: Tensor) -> None: ...
    def linear(self, strips: Tensor, bias: Tensor | None, gated: bool, x: Tensor, out: Tensor) -> None: ...
    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None: ...
    def rope_store(
        self,
        qkv: Tensor,
        rotation: Tensor,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        eps: float,
        tiles: Tensor,
        head_dim: int,
        batch: Batch,
        queries: Tensor,
    ) -> None: ...
    def attention(self, queries: Tensor, tiles: Tensor, head_dim: int, batch: Batch, out: Tensor) -> None: ...
    def run(self, rows: int, stores_only: bool) -> None: ...
