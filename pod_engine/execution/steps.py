"""Runs a plan. On a device that works by itself, each decode step is prepared during the one before."""

from collections.abc import Callable, Iterator

from pod_engine.execution.runner import Runner
from pod_engine.sampling.masks import fetch_drafts
from pod_engine.scheduler.plan import Plan
from pod_engine.scheduler.scheduler import Scheduler


def run_steps(
    scheduler: Scheduler, runner: Runner, plan: Plan, undisturbed: Callable[[], bool]
) -> Iterator[tuple[Plan, bool]]:
    """Yield each plan once it has advanced, and whether another is running by then.

    Between two such steps the device waits only while the host looks the tokens over and hands them back.
    A page that an advance frees may still be read by the running step. That is safe, because until the last
    step has ended, pages go only to later steps on the same stream.
    """
    if spans := scheduler.drafting.propose_by_model(plan):
        scheduler.add_drafts(spans)
    if fetch_drafts(plan.spans):
        scheduler.add_drafts(scheduler.drafting.adopt(plan.spans))
    if not runner.forward.runs_beside_host:
        scheduler.advance(plan, runner.run(plan))
        yield plan, False
        return
    runner.prepare(plan)
    hidden = runner.launch(plan)
    while True:
        collect = runner.choose_tokens(plan, hidden)
        if ahead := scheduler.plan_ahead(plan) if undisturbed() else None:
            runner.forward.prepare(ahead.spans)
        results = collect()
        if ahead and undisturbed() and (token_ids := scheduler.confirm(ahead, results)):
            hidden = runner.launch(ahead, token_ids)
        elif ahead:
            scheduler.abandon(ahead)
            ahead = None
        scheduler.advance(plan, results)
        yield plan, ahead is not None
        if ahead is None:
            return
        plan = ahead
