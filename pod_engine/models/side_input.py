"""Rows that a layer gets from outside the forward, such as those of an n-gram table on disk."""

from dataclasses import dataclass

from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.interface import Backend
from kvrelay_kernels.lane import LANE_COUNTERS, LaneError
from pod_engine.models.weights.source import WeightFiles

SideInputError = LaneError  # a whole step has had no rows


@dataclass(frozen=True)
class StepLimits:
    max_rows: int
    max_sequences: int


class SideInput:
    """The engine's side of one. This class itself is for the models that have none."""

    has_lane = False
    description = ""  # what two pods must agree on
    context_length = 0  # how many tokens before a sequence's first row it needs

    def check(self, settings: PodSettings) -> None:
        given = {"--ngram-table": settings.ngram_table, "--ngram-cache-mib": settings.ngram_cache_mib}
        for flag, value in given.items():
            if value is not None:
                raise SetupError(f"{flag} is for models with an n-gram table, and this one has none")

    def locate(self, weights: WeightFiles, settings: PodSettings) -> None:
        """Claim its tensors of the checkpoint."""

    def start(self, settings: PodSettings, limits: StepLimits, ranks: Ranks, backend: Backend) -> None:
        """On every rank, before the first forward."""

    def context(self, token_ids: list[int], position: int) -> list[int]:
        """Those tokens, for a sequence whose rows start at this position."""
        return []

    def prefetch(self, token_ids: list[int], drafts: list[int]) -> None:
        """The next step will have rows for the sequence's last token and for these drafts."""

    def finish(self) -> dict[int, str]:
        """After each forward, on rank 0. Return what is wrong with each row that got nothing sound."""
        return {}

    def finish_rank(self, rank: int) -> None:
        """On rank 0, once another rank has finished the forward."""

    def counters(self) -> dict[str, int]:
        return dict.fromkeys(LANE_COUNTERS, 0)
