"""Records what becomes of each request: in metrics, the log and traces, and for the live page's plots."""

import contextlib
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from prometheus_client import Counter, Histogram

from kvrelay_core import metrics
from kvrelay_core.api import Delta
from kvrelay_core.errors import DeadlineError, InvalidRequestError, OverloadedError, UnavailableError
from kvrelay_core.logs import about
from kvrelay_core.request import ChunkPolicy, Phase
from router_service.request.answer import Answer
from router_service.request.origin import Origin
from router_service.request.tracing import Tracer

RECENT_SECONDS = 300
_MAX_RETRY_AFTER_S = 30

log = logging.getLogger(__name__)


class Latency:
    """A histogram, plus the median and the worst of each recent second."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._seconds: deque[tuple[int, float, float]] = deque(maxlen=RECENT_SECONDS)
        self._second, self._values = 0, list[float]()

    def observe(self, now: float, seconds: float) -> None:
        self._histogram.observe(seconds)
        if int(now) != self._second:
            self._seconds += self._summary()
            self._second, self._values = int(now), []
        self._values.append(seconds)

    def recent(self, now: float) -> list[tuple[int, float, float]]:
        """(seconds ago, median, worst), oldest first."""
        seconds = ((int(now) - at, median, worst) for at, median, worst in [*self._seconds, *self._summary()])
        return [second for second in seconds if second[0] < RECENT_SECONDS]

    def _summary(self) -> list[tuple[int, float, float]]:
        return [(self._second, statistics.median(self._values), max(self._values))] if self._values else []


class Monitor:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.registry = metrics.new_registry()
        self.first_token = Latency(self._histogram("time_to_first_token", "From a request's arrival."))
        self.token_gap = Latency(self._histogram("token_gap", "Between two tokens of one choice."))
        self._duration = self._histogram("request", "From the arrival to the end of a finished request.")
        self._requests = self._counter("requests", "Requests that have ended.", "api", "outcome")
        self._placements = self._counter("placements", "Where prompts were sent.", "placement")
        self._chunk_decisions = self._counter("chunk_decisions", "Chunk sizes chosen or revised.", "size")
        self._migrations = self._counter("migrations", "Requests resumed after their decode pod had gone.")
        self._slow_readers = self._counter(
            "slow_readers", "Requests resumed after their client had fallen behind."
        )
        self._last_first_token_s = 0.0
        self._tokens = {
            "prompt_tokens": self._counter("prompt_tokens", "Tokens of the prompts that got an answer."),
            "cached_tokens": self._counter("cached_tokens", "Those found in either pod's prefix cache."),
            "completion_tokens": self._counter("completion_tokens", "Tokens generated."),
        }
        for placement in ("local", "remote"):
            self._placements.labels(placement)

    def placed(self, *, remote: bool) -> None:
        self._placements.labels("remote" if remote else "local").inc()

    def chose(self, policy: ChunkPolicy) -> None:
        self._chunk_decisions.labels(policy.size).inc()

    def moved(self, answer: Answer, origin: Origin, reason: str, *, orderly: bool) -> None:
        self._migrations.inc()
        level = logging.INFO if orderly else logging.WARNING
        log.log(level, "Resuming a request: %s", reason, extra=about(answer.id, trace_id=origin.trace_id))

    def fell_behind(self, answer: Answer, origin: Origin) -> None:
        self._slow_readers.inc()
        fields = about(answer.id, trace_id=origin.trace_id)
        log.info("Resuming a request whose client had fallen behind", extra=fields)

    def retry_after_s(self) -> int:
        """Half of the latest wait for a first token, by when about half of the queue will have started."""
        return min(_MAX_RETRY_AFTER_S, 1 + int(self._last_first_token_s / 2))

    @contextlib.contextmanager
    def handling(self, origin: Origin) -> Iterator[None]:
        """Trace a call from start to end, and record it if it is refused."""
        with self.tracer.follow(origin):
            try:
                yield
            except BaseException as error:
                if isinstance(error, Exception) and not origin.answers:
                    origin.refusal = origin.as_refusal(error)
                origin.failure = origin.failure or _outcome(error, is_refusal=bool(origin.refusal))
                if origin.refusal:
                    self._requests.labels(origin.api, origin.failure).inc()
                    fields = origin.about(origin.request_id, outcome=origin.failure, **vars(origin.refusal))
                    log.info("Request refused", extra=fields)
                raise

    @contextlib.contextmanager
    def watching(self, answer: Answer, origin: Origin) -> Iterator[Callable[[list[Delta]], None]]:
        """Record a request from start to end. Yields the function to call with each batch of deltas."""
        first: float | None = None
        last_times: dict[int, float] = {}
        origin.answers.append(answer)
        answer.timeline.is_kept = origin.wants_timeline
        if log.isEnabledFor(logging.DEBUG):
            answer.timeline.is_kept = True
            answer.timeline.on_end = partial(_log_phase, answer.id, origin.trace_id, origin.arrival)

        def on_deltas(deltas: list[Delta]) -> None:
            nonlocal first
            now = time.monotonic()
            for delta in deltas:
                if not delta.token_ids:
                    continue
                if first is None:
                    first = self._last_first_token_s = now - origin.arrival
                    origin.first_token_s = origin.first_token_s or first
                    self.first_token.observe(now, first)
                elif delta.index in last_times:
                    self.token_gap.observe(now, now - last_times[delta.index])
                last_times[delta.index] = now
            if answer.finished:  # now, so that a client that has its answer finds it counted
                self._ended(answer, origin, first, None)

        try:
            yield on_deltas
        except BaseException as error:
            if not answer.finished:
                self._ended(answer, origin, first, error)
            raise

    def _ended(
        self, answer: Answer, origin: Origin, first: float | None, error: BaseException | None
    ) -> None:
        outcome, elapsed = _outcome(error), time.monotonic() - origin.arrival
        usage, trace = asdict(answer.usage()), answer.trace()
        self._requests.labels(origin.api, outcome).inc()
        if error is None:
            self._duration.observe(elapsed)
        else:
            origin.failure = origin.failure or outcome
        if first is not None or answer.finished:
            for name, count in usage.items():
                self._tokens[name].inc(count)
        is_ours = outcome in ("unavailable", "failed")
        fields = origin.about(
            answer.id,
            outcome=outcome,
            **usage,
            prefill_pod=trace.prefill_pod,
            decode_pod=trace.decode_pod,
            first_token_ms=None if first is None else 1000 * first,
            total_ms=1000 * elapsed,
            error=str(error) if is_ours else None,
        )
        log.log(logging.WARNING if is_ours else logging.INFO, "Request ended", extra=fields)

    def _histogram(self, name: str, description: str) -> Histogram:
        name = f"kvrelay_router_{name}_seconds"
        return Histogram(name, description, buckets=metrics.SECONDS_BUCKETS, registry=self.registry)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_router_{name}_total", description, labels, registry=self.registry)


def _log_phase(request_id: str, trace_id: str, arrival: float, phase: Phase) -> None:
    fields = about(
        request_id,
        trace_id=trace_id,
        phase=phase.name,
        pod=phase.pod,
        tokens=phase.tokens or None,
        start_ms=1000 * (phase.start_s - arrival),
        total_ms=1000 * (phase.end_s - phase.start_s),
        note=phase.note,
    )
    log.debug("Phase failed" if phase.failed else "Phase ended", extra=fields)


def _outcome(error: BaseException | None, *, is_refusal: bool = False) -> str:
    match error:
        case None:
            return "finished"
        case InvalidRequestError():
            return "invalid"
        case UnavailableError():
            return "unavailable"
        case OverloadedError():
            return "overloaded"
        case DeadlineError():
            return "cancelled"
        case Exception():
            return "invalid" if is_refusal else "failed"
    return "cancelled"
