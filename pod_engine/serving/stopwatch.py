"""Times a request's phases on one pod, for the timeline that its router keeps."""

import time

from kvrelay_core.request import Phase
from pod_engine.scheduler.plan import Event


class Stopwatch:
    """It starts when the request arrives, and gives seconds since then."""

    def __init__(self) -> None:
        self._arrival = time.monotonic()
        self._is_queued = True

    def now(self) -> float:
        return time.monotonic() - self._arrival

    def phases_before(self, event: Event) -> tuple[Phase, ...]:
        """Those that this event of the request's job ends. The first event ends the queue."""
        phases = (event.shifted(-self._arrival),) if isinstance(event, Phase) else ()
        was_queued, self._is_queued = self._is_queued, False
        if was_queued:
            return Phase("queue", 0.0, phases[0].start_s if phases else self.now()), *phases
        return phases
