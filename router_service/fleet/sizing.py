"""How many pods of each role the offered load needs: replays the last minute's arrivals on other fleets.

All that it uses comes from the pods, so every router gives the same answer.
"""

import bisect
import heapq
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kvrelay_core.report import Load
from kvrelay_core.settings import Role, RouterSettings
from router_service.fleet import cost
from router_service.fleet.chunk_policy import JOINING_ROWS

_LATE_SHARE = 0.05  # of first tokens, and of streams that find their pod too full
# Without --ttft-target-ms, or if a prompt alone takes longer than that, it may wait so long for its turn.
_DEFAULT_WAIT_MS = 1000
# Of more prompts than this, every nth is replayed on an nth of the pods, which bounds a scrape's work.
_MAX_REPLAYED = 4096

_Arrival = tuple[float, int]  # when, in ms from now, and how many tokens
_Timing = Callable[[int], float]  # a pod's ms for so many tokens; infinite if it would not get them


def desired_pods(
    settings: RouterSettings, decode: Sequence[Load], prefill: Sequence[Load], *, splits: bool
) -> dict[Role, int]:
    """It needs a decode pod's load. `splits` says whether the deployment has prefill pods, ready or not."""
    replay = _Replay(settings, decode, prefill, splits)
    plenty = replay.plenty

    def is_enough(num_decode: int) -> bool:
        return replay.is_in_time(plenty, num_decode)

    num_decode = _fewest(is_enough, replay.fewest_for_streams(plenty, plenty), plenty)
    num_prefill = _fewest(lambda count: replay.is_in_time(count, num_decode), 1, plenty) if splits else 0
    # A queue for those pods spreads out a burst's streams, which may then need fewer.
    least = replay.fewest_for_streams(num_prefill, num_decode)
    num_decode = _fewest(
        lambda count: replay.is_in_time(num_prefill, count), min(least, num_decode), num_decode
    )
    return {"prefill": num_prefill, "decode": num_decode}


class _Replay:
    def __init__(
        self, settings: RouterSettings, decode: Sequence[Load], prefill: Sequence[Load], splits: bool
    ) -> None:
        self._settings = settings if splits else replace(settings, local_prefill_tokens=2**31)
        self._decode, self._prefill = _typical(decode), _typical(prefill or decode)
        traffic = [load.traffic for load in (*decode, *prefill) if load.traffic]
        prompts = _in_order([(each.prompt_ages_ms, each.prompt_tokens) for each in traffic])
        self._stride = 1 + len(prompts) // _MAX_REPLAYED
        self._prompts = prompts[:: self._stride]

        self._gap_ms = cost.gap_target_ms(settings, self._decode)
        if self._gap_ms <= self._decode.decode_step_ms:  # no number of pods would meet it
            self._gap_ms = cost.gap_target_ms(RouterSettings(), self._decode)
        self._max_rows = min(_rows_within(self._gap_ms, self._decode), _rows_with_room(decode))
        self._streams = _in_order([(each.stream_ages_ms, each.stream_tokens) for each in traffic])
        crowds = _crowds(self._streams, self._decode.step_ms(self._max_rows))
        self._usual_streams = statistics.fmean(crowds)
        self.plenty = max(1, len(prompts), crowds[-1])  # pods of a role, with which nothing waits
        self._deadlines_ms = self._deadlines()

    def fewest_for_streams(self, num_prefill: int, num_decode: int) -> int:
        """The decode pods that hold the streams, which begin later for this fleet's queue of prompts.

        Short prompts go first, so a stream waits for about half of the queue that it finds.
        """
        first_tokens_ms = self._first_tokens_ms(num_prefill, num_decode)
        streams = []
        for at_ms, num_tokens in self._streams:
            if num_before := bisect.bisect(self._prompts, (at_ms, math.inf)):
                at_ms += max(0, first_tokens_ms[num_before - 1] - at_ms) / 2
            streams.append((at_ms, num_tokens))
        crowds = _crowds(sorted(streams), self._decode.step_ms(self._max_rows))
        return max(1, math.ceil(crowds[-1 - int(_LATE_SHARE * len(crowds))] / self._max_rows))

    def is_in_time(self, num_prefill: int, num_decode: int) -> bool:
        num_late = sum(map(operator.gt, self._first_tokens_ms(num_prefill, num_decode), self._deadlines_ms))
        return num_late <= _LATE_SHARE * len(self._prompts)

    def _first_tokens_ms(self, num_prefill: int, num_decode: int) -> list[float]:
        """Each prompt goes to the pod that would finish it first."""
        num_rows = self._usual_streams / num_decode
        turns_ms = 2 * self._decode.step_ms(num_rows)
        roles = [
            ([-math.inf] * max(1, count // self._stride), timing)  # a heap of when each pod is free
            for count, timing in zip((num_prefill, num_decode), self._timings(num_rows), strict=True)
        ]
        first_tokens_ms = []
        for at_ms, num_tokens in self._prompts:
            done_ms, free = min((max(at_ms, free[0]) + timing(num_tokens), free) for free, timing in roles)
            heapq.heapreplace(free, done_ms)
            first_tokens_ms.append(done_ms + turns_ms)
        return first_tokens_ms

    def _timings(self, num_rows: float) -> tuple[_Timing, _Timing]:
        """Of a prefill pod and of a decode pod, while decode pods have so many rows."""
        rows, pinned = math.ceil(num_rows), self._settings.local_prefill_tokens
        decode = replace(self._decode, running=rows + JOINING_ROWS, decode_rows=rows)
        chunk = cost.remote_chunk_size(self._settings, decode, contended=True)
        most_local = cost.harmless_tokens(self._settings, decode) if pinned is None else pinned
        # Prompts in a queue share their steps, so a token bears only its part of one.
        remote_token_ms = self._prefill.prefill_token_ms + self._prefill.decode_step_ms / chunk
        local_chunk = cost.chunk_size(self._settings, decode, contended=True)
        local_token_ms = decode.prefill_token_ms + decode.step_ms(num_rows) / local_chunk

        def remote(num_tokens: int) -> float:
            return num_tokens * remote_token_ms if num_tokens > (pinned or 0) else math.inf

        def local(num_tokens: int) -> float:
            return num_tokens * local_token_ms if num_tokens <= most_local else math.inf

        return remote, local

    def _deadlines(self) -> list[float]:
        (remote, local), target_ms = self._timings(0), self._settings.ttft_target_ms or 0
        deadlines = []
        for at_ms, num_tokens in self._prompts:
            alone_ms = min(remote(num_tokens), local(num_tokens)) + 2 * self._decode.decode_step_ms
            deadlines.append(at_ms + (target_ms if alone_ms < target_ms else alone_ms + _DEFAULT_WAIT_MS))
        return deadlines


def _fewest(is_enough: Callable[[int], bool], least: int, most: int) -> int:
    if least >= most or is_enough(least):
        return least
    return bisect.bisect_left(range(most), True, lo=least + 1, key=is_enough)


def _typical(loads: Sequence[Load]) -> Load:
    """The median of each time, over the pods that have measured it."""

    def median(times: Iterable[float]) -> float:
        return statistics.median([ms for ms in times if ms] or [0])

    return Load(
        decode_step_ms=median(load.decode_step_ms for load in loads),
        decode_row_ms=median(load.decode_row_ms for load in loads),
        prefill_token_ms=median(load.prefill_token_ms for load in loads),
    )


def _in_order(columns: list[tuple[Sequence[float], Sequence[int]]]) -> list[_Arrival]:
    return sorted((-age, count) for ages, counts in columns for age, count in zip(ages, counts, strict=True))


def _rows_within(gap_ms: float, decode: Load) -> float:
    return 1 + (gap_ms - decode.decode_step_ms) / decode.decode_row_ms if decode.decode_row_ms else 2**31


def _rows_with_room(decode: Sequence[Load]) -> float:
    """How many sequences like today's a pod can hold. One that has a queue shows it."""
    if full := [load.running for load in decode if load.waiting and load.running]:
        return statistics.fmean(full)
    if not (num_held := sum(load.pages.held for load in decode)):
        return math.inf
    num_pages = statistics.fmean(load.pages.total for load in decode)
    return max(1, sum(load.running for load in decode) * num_pages / num_held)


def _crowds(streams: list[_Arrival], step_ms: float) -> list[int]:
    """How many streams would be live as each arrives, if every step took `step_ms`. In rising order."""
    ends: list[float] = []
    crowds = []
    for at_ms, num_tokens in streams:
        while ends and ends[0] <= at_ms:
            heapq.heappop(ends)
        heapq.heappush(ends, at_ms + num_tokens * step_ms)
        crowds.append(len(ends))
    return sorted(crowds) or [0]
