"""A pod's recent jobs: what they asked of it, for sizing, and how long their pages took to send."""

import asyncio
from collections import deque
from dataclasses import dataclass

from kvrelay_core.report import TRAFFIC_WINDOW_MS, Traffic
from kvrelay_core.request import PromptReport, Token
from pod_engine.scheduler.plan import Computed, Event
from pod_engine.scheduler.sequence import Job

_MAX_ENDED = 4096
# A shorter transfer says more about a lease's fixed cost than about the link.
_MIN_TRANSFER_TOKENS = 64
_NUM_TRANSFERS = 4


@dataclass(slots=True)
class _Entry:
    arrival_ms: float
    num_choices: int  # none for an export
    max_tokens: int
    num_to_compute: int | None  # a bound, until the prompt is done or given up
    num_computed: int = 0
    num_generated: int = 0
    last_send: tuple[float, int] | None = None  # when an export's last chunk was ready, and its tokens


class JobLog:
    """For the asyncio loop. The engine's thread only reads `transfer_token_ms`."""

    def __init__(self) -> None:
        self.transfer_token_ms = 0.0
        self._open: dict[str, _Entry] = {}
        self._ended = deque[_Entry](maxlen=_MAX_ENDED)
        self._transfers = deque([0.0] * _NUM_TRANSFERS, maxlen=_NUM_TRANSFERS)

    def begin(self, job: Job) -> None:
        num_choices = 0 if job.kind == "export" else len(job.choices)
        num_to_compute = 0 if job.kind == "receive" else len(job.prompt) - 1
        self._open[job.id] = _Entry(_now_ms(), num_choices, job.params.max_tokens, num_to_compute)

    def note(self, job_id: str, event: Event) -> None:
        entry = self._open[job_id]
        match event:
            case Token():
                entry.num_generated += 1
            case PromptReport():
                entry.num_computed, entry.num_to_compute = sum(event.chunks), None
            case Computed():
                entry.num_computed += sum(event.chunks)
                if event.last:
                    num_tokens = max((len(region.places) for region in event.regions), default=0)
                    entry.num_to_compute, entry.last_send = None, (_now_ms(), num_tokens)

    def end(self, job_id: str) -> None:
        self._ended.append(entry := self._open.pop(job_id))
        ready_ms, num_tokens = entry.last_send or (0, 0)
        if num_tokens >= _MIN_TRANSFER_TOKENS:
            # The best of the last few, because a peer's first transfer also connects, and any may be held up.
            self._transfers.append((_now_ms() - ready_ms) / num_tokens)
            self.transfer_token_ms = min(self._transfers)

    def traffic(self) -> Traffic:
        now = _now_ms()
        ended = [entry for entry in self._ended if now - entry.arrival_ms < TRAFFIC_WINDOW_MS]
        prompts = [
            (now - entry.arrival_ms, num_tokens)
            for entry in (*ended, *self._open.values())
            if (num_tokens := entry.num_to_compute or entry.num_computed)
        ]
        streams = [
            (now - entry.arrival_ms, entry.num_generated // entry.num_choices)
            for entry in ended
            for _ in range(entry.num_choices)
        ]
        usual = self._usual_answer_tokens()
        streams += [
            (
                now - entry.arrival_ms,
                max(entry.num_generated // entry.num_choices, min(usual, entry.max_tokens)),
            )
            for entry in self._open.values()
            for _ in range(entry.num_choices)
        ]
        return Traffic(*_columns(prompts), *_columns(streams))

    def _usual_answer_tokens(self) -> int:
        """Answers still open add their tokens but not their number, or the short ones would count most."""
        num_tokens = sum(entry.num_generated for entry in (*self._ended, *self._open.values()))
        return num_tokens // max(1, sum(entry.num_choices for entry in self._ended))


def _columns(rows: list[tuple[float, int]]) -> tuple[tuple[float, ...], tuple[int, ...]]:
    return tuple(age for age, _ in rows), tuple(num_tokens for _, num_tokens in rows)


def _now_ms() -> float:
    return 1000 * asyncio.get_running_loop().time()
