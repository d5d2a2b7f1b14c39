"""What every tier does for a restore: read blocks, check them, and know whether it is worth the wait."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import MutableMapping, Sequence

import cachetools

from kvrelay_core.tiers import Key, Peer, TierLoad, TierReport
from kvtransfer.tiers.blocks import Block, Blocks
from kvtransfer.tiers.store import TierError
from pod_engine.serving.pod import Pod

# A read may take this much longer than computing would, since it leaves the cores to other requests.
_SLACK_MS = 50
_PATIENCE_S = 1.0  # beyond a batch's share of the time to compute its prefix
_MIN_TIMED_BYTES = 256 << 10  # a smaller read says little about the time for each byte
_NUM_TIMINGS = 4
_PAUSE_S = {"failed": 2.0, "slow": 30.0}  # after which it is tried again
_WARNING_PERIOD_S = 60.0

log = logging.getLogger(__name__)


class Tier(ABC):
    def __init__(self, name: str, pod: Pod, blocks: Blocks) -> None:
        self.name = name
        self.hit_tokens = 0
        self._pod = pod
        self._blocks = blocks
        self._view = pod.tier_views[name]
        self._num_errors = 0
        self._num_reads = 0  # under way
        self._byte_ms = deque([0.0] * _NUM_TIMINGS, maxlen=_NUM_TIMINGS)
        self._best_byte_ms = 0.0  # of those, because any one read may be held up
        self._timed_at = self._paused_until = 0.0
        self._warned: MutableMapping[str, bool] = cachetools.TTLCache(64, _WARNING_PERIOD_S)

    @abstractmethod
    async def _fetch(self, keys: Sequence[Key], peer: Peer | None) -> dict[Key, Block]:
        """The intact blocks that it has. It may raise TierError."""

    def load(self) -> TierLoad:
        return TierLoad(
            self.name, hit_tokens=self.hit_tokens, errors=self._num_errors, token_ms=self._token_ms
        )

    def beats_computing(self, num_pages: int) -> bool:
        """For any thread."""
        read_ms = self._best_byte_ms * self._blocks.prefix_bytes(num_pages)
        return not self._is_paused and read_ms <= self._compute_ms(num_pages) + _SLACK_MS

    async def read(
        self, keys: Sequence[Key], num_pages: int, peer: Peer | None = None
    ) -> dict[Key, Block] | None:
        """Some of the blocks that spare computing `num_pages`. None if it has failed, now or lately."""
        if self._is_paused:
            return None
        share = sum(self._blocks.size(key.group) for key in keys) / self._blocks.prefix_bytes(num_pages)
        # Reads take turns, as computing their prompts would. So a burst doesn't make the tier look slow.
        started, num_turns = time.monotonic(), self._num_reads + 1
        limit_s = _PATIENCE_S + num_turns * share * self._compute_ms(num_pages) / 1000
        self._num_reads += 1
        try:
            found = await asyncio.wait_for(self._fetch(keys, peer), limit_s)
        except TimeoutError:
            self._pause("slow", "it gives no answer in the time that computing would take")
        except TierError as error:
            self._pause("failed", str(error))
        else:
            if (num_found := sum(len(block.data) for block in found.values())) >= _MIN_TIMED_BYTES:
                self._timed_at = time.monotonic()
                self._time(1000 * (self._timed_at - started) / num_turns / num_found)
            return found
        finally:
            self._num_reads -= 1
        return None

    async def refresh(self) -> None:
        self._report()

    def _report(self, stored: tuple[bytes, ...] = (), evicted: tuple[bytes, ...] = ()) -> None:
        """A tier that is too slow is read no more, so its times are forgotten in order to take new ones."""
        is_slow = self._token_ms > self._pod.load.prefill_token_ms
        if is_slow and time.monotonic() - self._timed_at > _PAUSE_S["slow"]:
            self._time(0.0)
        token_ms = math.inf if self._is_paused else self._token_ms
        if stored or evicted or token_ms != self._view.token_ms:
            self._pod.report_tier(TierReport(self.name, token_ms, stored, evicted))

    def _warn(self, problem: str) -> None:
        self._num_errors += 1
        if problem not in self._warned:
            self._warned[problem] = True
            log.warning("The %s cache tier has a problem, which fails no request: %s", self.name, problem)

    def _pause(self, kind: str, problem: str) -> None:
        self._warn(problem)
        self._paused_until = time.monotonic() + _PAUSE_S[kind]
        self._report()

    def _time(self, byte_ms: float) -> None:
        self._byte_ms.append(byte_ms)
        self._best_byte_ms = min(self._byte_ms)

    @property
    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @property
    def _token_ms(self) -> float:
        return self._best_byte_ms * self._blocks.token_bytes

    def _compute_ms(self, num_pages: int) -> float:
        return num_pages * self._blocks.page_size * self._pod.load.prefill_token_ms
