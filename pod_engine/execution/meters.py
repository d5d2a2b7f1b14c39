"""What a pod counts and times."""

from prometheus_client import Histogram

from kvrelay_core import metrics
from pod_engine.execution.job_log import JobLog

_CHUNK_BUCKETS = tuple(2**power for power in range(4, 14))


class Meters:
    def __init__(self) -> None:
        self.registry = metrics.new_registry()
        self.totals = dict.fromkeys(metrics.TOTALS, 0.0)  # for /metrics here, and for a router's
        self.jobs = JobLog()
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival here.")
        self.token_gap = self._histogram("token_gap_seconds", "Between two tokens of one choice.")
        self._steps = self._histogram("step_seconds", "One forward, with its sampling.")
        self._chunks = self._histogram("chunk_tokens", "The prefill tokens of a forward.", _CHUNK_BUCKETS)

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.totals[name] += amount

    def record_step(self, seconds: float, num_prefill: int) -> None:
        """The engine's thread calls this, and nothing else adds to its total."""
        self._steps.observe(seconds)
        if num_prefill:
            self._chunks.observe(num_prefill)
            self.add(prefill_tokens=num_prefill)

    def _histogram(
        self, name: str, description: str, buckets: tuple[float, ...] = metrics.SECONDS_BUCKETS
    ) -> Histogram:
        return Histogram(f"kvrelay_pod_{name}", description, buckets=buckets, registry=self.registry)
