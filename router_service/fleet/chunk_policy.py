"""Chooses a request's chunk size from its decode pod's load."""

from kvrelay_core.report import Load
from kvrelay_core.request import ChunkPolicy
from kvrelay_core.settings import RouterSettings

IDLE_CHUNK = 2048
CONTENDED_CHUNK = 512
# A size from --itl-target-ms is a multiple of this, so that noise in the step cost seldom revises it.
_GRAIN = 16


def choose_chunk_policy(settings: RouterSettings, load: Load, *, contended: bool) -> ChunkPolicy:
    """`contended` says whether another request has live decode rows on the pod that reported `load`."""
    if settings.chunk_size is not None:
        return ChunkPolicy(settings.chunk_size, settings.chunk_size)
    contended_size = CONTENDED_CHUNK
    if settings.itl_target_ms is not None and load.prefill_token_ms > 0:
        affordable = min(
            (settings.itl_target_ms - load.decode_step_ms) / load.prefill_token_ms, contended_size
        )
        contended_size = max(_GRAIN, int(affordable) // _GRAIN * _GRAIN)
    return ChunkPolicy(contended_size if contended else IDLE_CHUNK, contended_size)
