"""The engine as the asyncio loop sees it: jobs go in, and events and reports come out."""

import asyncio
import contextlib
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.report import Load, PodInfo, Report
from kvrelay_core.request import check_request
from kvrelay_core.settings import Role
from kvrelay_core.tiers import TierReport, TierView
from pod_engine.execution.engine import Engine, Update
from pod_engine.execution.engine_thread import EngineThread
from pod_engine.execution.meters import Meters
from pod_engine.loading.loader import LoadedModel
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.scheduler.plan import Event
from pod_engine.scheduler.scheduler import Scheduler
from pod_engine.scheduler.sequence import Job, SharedPolicy
from pod_engine.scheduler.tiering import Restore, Restored, Save
from pod_engine.serving.tiers import PodTiers

# A watcher that falls this far behind is dropped, and starts again from a snapshot.
_MAX_UNREAD_REPORTS = 4096


class Pod:
    def __init__(self, role: Role, model: LoadedModel) -> None:
        self.info = PodInfo(
            role,
            uuid.uuid4().hex,
            model.identity,
            model.max_tokens,
            model.scheduler.cache.lookback,
            model.shares_cores,
        )
        self.context = model.runner.context
        self._drafting = model.scheduler.drafting
        self.checkpoint = model.checkpoint
        self.meters = Meters()
        self.load = Load()
        self._vocab_size = model.vocab_size
        self.engine = Engine(model.scheduler, model.runner, self.meters, self._publish)
        self.thread = EngineThread(self.engine, model.warm_up_rows, model.stall_limits)
        self.draining = asyncio.Event()
        self.tiers: PodTiers | None = None
        self.tier_views = defaultdict[str, TierView](TierView)
        self._tiering = model.scheduler.tiering
        self._loop: asyncio.AbstractEventLoop
        self._listeners: dict[str, Callable[[Event], None]] = {}
        self._cached: set[bytes] = set()
        self._job_ids: set[str] = set()  # those that `load` counts
        self._report_number = 0
        self._watchers: list[asyncio.Queue[Report]] = []
        self._num_sent = 0
        self._num_applied = -1  # until the engine has warmed up
        self._progress = asyncio.Event()
        self._callbacks = deque[tuple[int, Callable[[], object]]]()  # each is due after so many commands
        self._has_stopped = False

    def use_tiers(self, tiers: PodTiers, peer_namespace: str) -> None:
        """Before `run`."""
        self.tiers = self._tiering.tiers = tiers
        self.info = replace(self.info, peer_namespace=peer_namespace)

    async def run(self) -> None:
        """Run the engine until cancelled. An error or a stall ends the pod, whose pages can't be trusted."""
        self._loop = asyncio.get_running_loop()
        try:
            await self.thread.run()
        finally:
            self._has_stopped = True
            self._call_due()

    async def drain(self) -> None:
        """Have routers send no more, and wait until the last job is released."""
        self.draining.set()
        self._report()
        while self._listeners:
            self._progress.clear()
            await self._progress.wait()
        if self.tiers:
            await self.tiers.flush()

    def submit(self, job: Job, policy: SharedPolicy, listener: Callable[[Event], None]) -> None:
        """`listener` gets the job's events until `release`, which every submitted job needs."""
        check_request(job.prompt, job.params, self._vocab_size, self.info.max_tokens)
        for choice, past in job.resumed.items():
            if len(past) >= job.params.max_tokens:
                raise InvalidRequestError(f"max_tokens leaves nothing to resume after {len(past)} tokens")
            rest = replace(job.params, max_tokens=job.params.max_tokens - len(past), min_tokens=0)
            check_request(job.prompt + past, rest, self._vocab_size, self.info.max_tokens)
            if not 0 <= choice < job.params.n:
                raise InvalidRequestError(f"a request of {job.params.n} choices has no choice {choice}")
        if job.id in self._listeners:
            raise InvalidRequestError(f"request id {job.id} is already in use on this pod")
        self._listeners[job.id] = listener
        self.meters.jobs.begin(job)
        self._send(lambda scheduler: scheduler.submit(job, policy))

    def end_transfer(self, job_id: str, num_tokens: int, num_scored: int) -> None:
        self._send(lambda scheduler: scheduler.end_transfer(job_id, num_tokens, num_scored))

    def end_restore(self, restore: Restore, restored: Restored) -> None:
        self._send(lambda scheduler: scheduler.end_restore(restore, restored))

    def end_save(self, save: Save) -> None:
        self._send(lambda scheduler: scheduler.end_save(save))

    def report_tier(self, report: TierReport) -> None:
        self.tier_views[report.name].apply(report)
        self._report(tiers=(report,))

    def stop_choice(self, job_id: str, choice: int) -> None:
        self._send(lambda scheduler: scheduler.cancel(job_id, choice))

    def release(self, job_id: str) -> None:
        """Cancel what is left of a job. The caller has stopped reading and writing its slots."""
        del self._listeners[job_id]
        self.meters.jobs.end(job_id)
        self._send(lambda scheduler: scheduler.cancel(job_id))

    def wake(self, grammar: RemoteGrammar) -> None:
        """The answers that the engine gave up on have come, and it may use the grammar's process again."""

        def command(scheduler: Scheduler) -> None:
            grammar.take_back()
            scheduler.wake(grammar)

        self._send(command)

    def after_commands(self, callback: Callable[[], object]) -> None:
        """Have it called once the engine has applied every call so far, or has stopped."""
        self._callbacks.append((self._num_sent, callback))
        self._call_due()

    def call_on_loop(self, callback: Callable[[], object]) -> None:
        """For the engine's thread, which a long forward may keep running after the loop has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def load_with_counters(self, *, with_traffic: bool = False) -> Load:
        lane = self.context.side_input.counters()
        return replace(
            self.load,
            request_ids=tuple(self._job_ids),
            lane=lane | vars(self._drafting.counts),
            totals={**self.meters.totals, **self._drafting.totals},
            tiers=self.tiers.loads() if self.tiers else (),
            traffic=self.meters.jobs.traffic() if with_traffic else None,
        )

    async def caught_up(self) -> None:
        """Wait until `load` reflects every call so far."""
        target = self._num_sent
        while self._num_applied < target:
            self._progress.clear()
            await self._progress.wait()

    async def watch(self) -> AsyncGenerator[Report, None]:
        """A snapshot, then each change."""
        unread: asyncio.Queue[Report] = asyncio.Queue()
        unread.put_nowait(
            Report(
                self._report_number,
                self.load,
                tuple(self._cached),
                (),
                self.info,
                self.draining.is_set(),
                joined=tuple(self._job_ids),
                tiers=tuple(
                    TierReport(name, view.token_ms, tuple(view.marks))
                    for name, view in self.tier_views.items()
                ),
            )
        )
        self._watchers.append(unread)
        try:
            while unread in self._watchers:
                yield await unread.get()
        finally:
            self._watchers = [other for other in self._watchers if other is not unread]

    def _send(self, command: Callable[[Scheduler], None]) -> None:
        self._num_sent += 1
        self.engine.send(command)

    def _call_due(self) -> None:
        while self._callbacks and (self._has_stopped or self._callbacks[0][0] <= self._num_applied):
            self._callbacks.popleft()[1]()

    def _report(self, **changes: Any) -> None:
        self._report_number += 1
        report = Report(self._report_number, self.load, draining=self.draining.is_set(), **changes)
        for unread in self._watchers:
            unread.put_nowait(report)
        self._watchers = [unread for unread in self._watchers if unread.qsize() < _MAX_UNREAD_REPORTS]

    def _publish(self, update: Update) -> None:
        self.call_on_loop(lambda: self._apply(update))

    def _apply(self, update: Update) -> None:
        if update.stored or update.evicted or update.joined or update.left or update.load != self.load:
            self.load = update.load
            self._cached.difference_update(update.evicted)
            self._cached.update(update.stored)
            self._job_ids.difference_update(update.left)
            self._job_ids.update(update.joined)
            self._report(stored=update.stored, evicted=update.evicted, joined=update.joined, left=update.left)
        for job_id, event in update.events:
            if listener := self._listeners.get(job_id):
                self.meters.jobs.note(job_id, event)
                listener(event)
        self._num_applied = update.num_commands
        self._call_due()
        self._progress.set()
