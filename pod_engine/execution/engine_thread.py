"""Runs the engine on its thread, and tells a stalled step from a long one."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

from kvrelay_core.errors import SetupError
from pod_engine.execution.engine import Engine

_STOP_WAIT_S = 2.0
_IDLE_SHARE = 0.002  # of a core. A thread that waits for a stuck worker still wakes now and then


@dataclass(frozen=True)
class StallLimits:
    """A step is stalled after so many looks that found no progress.

    Looks are counted, not seconds, so that a pod that was frozen as a whole doesn't blame its engine.
    """

    looks: int
    period_s: float = 1.0
    # On a CPU a forward may take any time, but it computes. A wait for a GPU spins whether that works or not.
    cpu_time_counts: bool = True

    @classmethod
    def of(cls, *, on_gpu: bool, has_lane: bool) -> "StallLimits":
        # The lane may wait a minute for its disk, and then fails only the step.
        return cls((60 if on_gpu else 8) + 120 * has_lane, cpu_time_counts=not on_gpu)


class EngineThread:
    def __init__(self, engine: Engine, warm_up_rows: int, stall_limits: StallLimits) -> None:
        self.stall_limits = stall_limits
        self._engine = engine
        self._outcome = Future[None]()
        self._thread = threading.Thread(target=self._main, args=[warm_up_rows], name="engine", daemon=True)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and not self._outcome.done()

    async def run(self) -> None:
        """Until cancelled. Raises what the engine raised, or SetupError if it stalls."""
        self._thread.start()
        ended, last, num_looks = asyncio.wrap_future(self._outcome), self._progress(), 0
        try:
            while not (await asyncio.wait([ended], timeout=self.stall_limits.period_s))[0]:
                (was_busy_since, cpu_time), last = last, self._progress()
                has_computed = last[1] - cpu_time > _IDLE_SHARE * self.stall_limits.period_s
                num_looks = (
                    0 if last[0] is None or last[0] != was_busy_since or has_computed else num_looks + 1
                )
                if num_looks >= self.stall_limits.looks:
                    seconds = num_looks * self.stall_limits.period_s
                    raise SetupError(
                        f"the engine has stalled: a step has made no progress for {seconds:.0f} s"
                    )
            ended.result()
        finally:
            self._engine.stop()
            await asyncio.wait([ended], timeout=_STOP_WAIT_S)

    def _progress(self) -> tuple[float | None, float]:
        cpu_time = 0.0
        if self.stall_limits.cpu_time_counts and self._thread.ident:
            with contextlib.suppress(OSError):  # it has just ended
                cpu_time = time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))
        return self._engine.busy_since, cpu_time

    def _main(self, warm_up_rows: int) -> None:
        try:
            self._engine.run(warm_up_rows)
            self._outcome.set_result(None)
        except BaseException as error:
            self._outcome.set_exception(error)
