"""The Python client of a kvrelay server. The names in `__all__` are public, and no others are."""

from kvrelay.client import AsyncClient, Client, RequestError
from kvrelay.completion import Choice, Completion
from kvrelay_core.api import Delta, ModelInfo, Sampling, TokenLogprobs, Trace, Usage

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "Completion",
    "Delta",
    "ModelInfo",
    "RequestError",
    "Sampling",
    "TokenLogprobs",
    "Trace",
    "Usage",
]
