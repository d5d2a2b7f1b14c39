"""How a pod's slots and recurrent states are spread over its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_kernels.kv_pool import KVShape
from pod_engine.models.parts import StateField


@dataclass(frozen=True)
class Spread:
    shape: KVShape  # of the whole model's slot
    kv_heads: Sequence[range]  # by rank. Every rank holds all of a slot's index keys
    state_heads: Sequence[range]
    state_fields: Sequence[StateField]  # where they lie is the same on every rank

    @property
    def state_width(self) -> int:
        """Of the whole model's state: its fields end to end."""
        num_heads = self.state_heads[-1].stop
        return sum(field.width * (num_heads if field.by_head else 1) for field in self.state_fields)
