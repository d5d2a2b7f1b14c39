"""One module for each row of kvrelay_core/families.py, with a `Config`, a function `load` and its `GGUF`."""

from importlib import import_module
from typing import Any, Protocol, cast

from kvrelay_core.checkpoint import Checkpoint
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import ModelConfig
from pod_engine.models.context import Model
from pod_engine.models.gguf_form import GgufForm


class FamilyModule(Protocol):
    Config: type[ModelConfig]
    GGUF: GgufForm  # if its row names a GGUF architecture

    def load(self, build: LayerBuilder, config: Any) -> Model:
        """`config` is the module's own `Config`."""


def family_of(checkpoint: Checkpoint) -> FamilyModule:
    return cast(FamilyModule, import_module(f"{__name__}.{checkpoint.architecture}"))
