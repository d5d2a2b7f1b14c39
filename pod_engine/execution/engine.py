"""The step loop, on a thread of its own: take commands, plan, run, advance, publish."""

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvrelay_core.report import Load
from pod_engine.execution.meters import Meters
from pod_engine.execution.runner import Runner
from pod_engine.execution.step_cost import StepCost
from pod_engine.execution.steps import run_steps
from pod_engine.scheduler.plan import Event, Plan
from pod_engine.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class Update:
    """All that has changed since the last update."""

    events: list[tuple[str, Event]]
    stored: tuple[bytes, ...]
    evicted: tuple[bytes, ...]
    joined: tuple[str, ...]  # job ids
    left: tuple[str, ...]
    load: Load
    num_commands: int  # applied since the start


class Engine:
    """Only the thread in `run` touches the scheduler. Others reach it through `send`."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, meters: Meters, publish: Callable[[Update], object]
    ) -> None:
        self.busy_since: float | None = None  # the start of its command or step; None while it waits for one
        self._scheduler = scheduler
        self._runner = runner
        self._meters = meters
        self._publish = publish
        self._commands: queue.SimpleQueue[Callable[[Scheduler], None] | None] = queue.SimpleQueue()
        self._num_commands = 0
        self._cost = StepCost()
        self._published: tuple[Load, int] | None = None

    def send(self, command: Callable[[Scheduler], None]) -> None:
        """Have `command` called between two steps."""
        self._commands.put(command)

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, warm_up_rows: int) -> None:
        self._warm_up(warm_up_rows)
        idle = False
        while self.apply_commands(wait=idle):
            idle = not self.step()

    def step(self) -> bool:
        """Return False if there was nothing to compute."""
        plan = self._scheduler.plan()
        self._publish_changes()  # before the forward, so that pages travel while it runs
        if plan.spans:
            self._run(plan)
        return bool(plan.spans)

    def _run(self, plan: Plan) -> None:
        started = self.busy_since = time.perf_counter()
        for done, more in run_steps(self._scheduler, self._runner, plan, self._commands.empty):
            elapsed, num_prefill = time.perf_counter() - started, done.num_prefill
            started = self.busy_since = started + elapsed
            self._cost.record(1000 * elapsed, sum(span.decodes for span in done.spans), num_prefill)
            num_rows = sum(span.end - span.start for span in done.spans)
            self._scheduler.drafting.costs.record_step(elapsed, num_rows, num_prefill)
            self._meters.record_step(elapsed, num_prefill)
            if more:
                self._publish_changes()

    def _warm_up(self, num_rows: int) -> None:
        """Record the forward and touch its buffers, and measure step costs for the first request."""
        self._runner.context.device.attach()
        self._runner.run_padding(num_rows)
        for num_prefill in (0, num_rows):
            started = time.perf_counter()
            self._runner.run_padding(num_prefill or 1)
            self._cost.record(1000 * (time.perf_counter() - started), 1, num_prefill)

    def apply_commands(self, *, wait: bool) -> bool:
        """Return False once told to stop."""
        while wait or not self._commands.empty():
            self.busy_since = None
            command, wait = self._commands.get(), False
            self.busy_since = time.perf_counter()
            if command is None:
                return False
            command(self._scheduler)
            self._num_commands += 1
        return True

    def _publish_changes(self) -> None:
        events, (stored, evicted) = self._scheduler.take_events(), self._scheduler.cache.take_changes()
        joined, left = self._scheduler.job_changes.take()
        load = replace(
            self._scheduler.load(),
            decode_step_ms=self._cost.step.reported,
            decode_row_ms=self._cost.row.reported,
            prefill_token_ms=self._cost.token.reported,
            transfer_token_ms=self._meters.jobs.transfer_token_ms,
        )
        if events or stored or evicted or joined or left or (load, self._num_commands) != self._published:
            self._published = (load, self._num_commands)
            self._publish(Update(events, stored, evicted, joined, left, load, self._num_commands))
