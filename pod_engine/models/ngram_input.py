"""The side input of a model with n-gram tables. A native thread, the lane, fetches each step's rows."""

from kvrelay_core import machine
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks, path_of
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.interface import Backend, Batch, Ops
from kvrelay_kernels.lane import Lane, LaneTap
from pod_engine.loading import budgets
from pod_engine.models.side_input import SideInput, StepLimits
from pod_engine.models.weights.ngram_tables import NgramConfig, describe_tables, find_tables
from pod_engine.models.weights.source import WeightFiles

_SPIN_S = 200e-6


class NgramInput(SideInput):
    """Rank 0 has the lane, and the other ranks tap it."""

    has_lane = True
    lane: Lane | LaneTap

    def __init__(self, ngrams: NgramConfig, vocab_size: int) -> None:
        self.ngrams = ngrams
        self._vocab_size = vocab_size

    def check(self, settings: PodSettings) -> None:
        pass

    def locate(self, weights: WeightFiles, settings: PodSettings) -> None:
        self._tables = find_tables(self.ngrams, weights, settings.ngram_table)
        self._path = settings.ngram_table or weights.folder

    def start(self, settings: PodSettings, limits: StepLimits, ranks: Ranks, backend: Backend) -> None:
        if ranks.rank:
            path, layout = ranks.links[0].receive()
            self.lane = LaneTap(self._tables, path, ranks.rank, layout)
        else:
            self.lane = self._own_lane = lane = self._start_lane(settings, limits)
            self.description, self.context_length = describe_tables(self._tables), lane.context_length
            for link in ranks.links:
                link.send([path_of(lane.shared_descriptor()), lane.layout(link.rank)])
        backend.attach_lane(self.lane)

    def request(self, ops: Ops, batch: Batch) -> None:
        """A forward's first op, so that the lane works while the first layers do."""
        if isinstance(self.lane, Lane):
            ops.request_ngrams(self.lane, batch)

    def context(self, token_ids: list[int], position: int) -> list[int]:
        return self._own_lane.context(token_ids, position)

    def prefetch(self, token_ids: list[int], drafts: list[int]) -> None:
        self._own_lane.prefetch([*self.context(token_ids, len(token_ids) - 1), token_ids[-1], *drafts])

    def finish(self) -> dict[int, str]:
        faults = self._own_lane.faults(0)
        self._own_lane.release(0)
        return faults

    def finish_rank(self, rank: int) -> None:
        self._own_lane.wait(rank)
        self._own_lane.release(rank)

    def counters(self) -> dict[str, int]:
        return self._own_lane.counters()

    def _start_lane(self, settings: PodSettings, limits: StepLimits) -> Lane:
        has_spare_core = (settings.threads or machine.num_usable_cores()) < machine.num_usable_cores()
        try:
            return Lane(
                self._tables,
                eos=self.ngrams.eos,
                vocab_size=self._vocab_size,
                max_tokens=limits.max_rows,
                max_sequences=limits.max_sequences,
                cache_bytes=budgets.row_cache_bytes(settings),
                max_decode_tokens=1 + settings.draft_tokens,
                num_ranks=settings.tensor_parallel,
                spin_s=_SPIN_S if has_spare_core else 0,
            )
        except ValueError as error:
            raise SetupError(f"the n-gram table in {self._path}: {error}") from None
