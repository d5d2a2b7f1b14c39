"""The source for safetensors files in which some matrices may be packed."""

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_kernels.fused import Weight
from pod_engine.models.weights.integers import skip_zero_biases
from pod_engine.models.weights.packed import take_mxfp4, take_packed, take_scaled
from pod_engine.models.weights.shard import Dim
from pod_engine.models.weights.source import Safetensors


class QuantizedSafetensors(Safetensors):
    def __init__(self, checkpoint: Checkpoint, rank: int = 0) -> None:
        super().__init__(checkpoint, rank)
        self._scheme = checkpoint.quantization()

    def matrix(self, name: str, outputs: Dim, inputs: Dim) -> Weight:
        packed = take_packed(self, self._scheme, name, outputs, inputs) if self._scheme else None
        return super().matrix(name, outputs, inputs) if packed is None else packed

    def stack(self, name: str, count: Dim, outputs: Dim, inputs: Dim) -> Weight:
        if f"{name}_blocks" in self:
            return take_mxfp4(self, name, count, outputs, inputs)
        if self._scheme and f"{name}_scale_inv" in self:  # as transformers' FP8 experts hold them
            return take_scaled(self, self._scheme, name, f"{name}_scale_inv", count, outputs, inputs)
        return super().stack(name, count, outputs, inputs)

    def finish(self) -> int:
        skip_zero_biases(self)
        return super().finish()
