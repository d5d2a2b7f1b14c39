"""Times a pod's whole steps (scheduler, batch building, kernels, sampling) in this process."""

import random

from kvrelay_core.request import ChunkPolicy, SamplingParams
from pod_engine.execution.steps import run_steps
from pod_engine.loading.loader import LoadedModel
from pod_engine.scheduler.plan import Event
from pod_engine.scheduler.sequence import Job, SharedPolicy
from router_service.fleet.chunk_policy import IDLE_CHUNK


def random_prompt(length: int, vocab_size: int) -> tuple[int, ...]:
    """A new one each time, so that the prefix cache never helps."""
    return tuple(random.choices(range(vocab_size), k=length))


def submit(model: LoadedModel, job_id: str, prompt: int, answer: int) -> None:
    job = Job(
        job_id, random_prompt(prompt, model.vocab_size), SamplingParams(max_tokens=answer, temperature=0)
    )
    model.scheduler.submit(job, SharedPolicy(ChunkPolicy(IDLE_CHUNK, IDLE_CHUNK)))


def step(model: LoadedModel) -> list[Event] | None:
    """None if there was nothing to do."""
    plan = model.scheduler.plan()
    if not plan.spans:
        return None
    list(run_steps(model.scheduler, model.runner, plan, undisturbed=lambda: False))
    return [event for _, event in model.scheduler.take_events()]
