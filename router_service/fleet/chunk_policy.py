"""Chooses each decode pod's chunk size from its load, and revises it while the pod has prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay_core.report import Load
from kvrelay_core.request import ChunkPolicy, Command
from kvrelay_core.settings import RouterSettings
from router_service.fleet.links import DecodeStream
from router_service.fleet.registry import PodView

IDLE_CHUNK = 2048
CONTENDED_CHUNK = 512
# A size from --itl-target-ms is a multiple of this, so that noise in the step cost seldom revises it.
_GRAIN = 16
# It leaves time for so many more rows, because prompts may finish before the next revision.
JOINING_ROWS = 4


def choose_chunk_policy(settings: RouterSettings, load: Load, *, contended: bool) -> ChunkPolicy:
    """`contended` says whether a request has live decode rows on the pod that reported `load`."""
    if settings.chunk_size is not None:
        return ChunkPolicy(settings.chunk_size, settings.chunk_size)
    contended_size = CONTENDED_CHUNK
    if settings.itl_target_ms is not None and load.prefill_token_ms > 0:
        step_ms = load.step_ms(min(load.running, load.decode_rows + JOINING_ROWS))
        affordable = min((settings.itl_target_ms - step_ms) / load.prefill_token_ms, contended_size)
        contended_size = max(_GRAIN, int(affordable) // _GRAIN * _GRAIN)
    if not contended:
        return ChunkPolicy(IDLE_CHUNK, contended_size)
    return ChunkPolicy(
        contended_size, contended_size, CONTENDED_CHUNK if contended_size < CONTENDED_CHUNK else 0
    )


@dataclass
class _Prompts:
    """This router's attempts on one decode pod that are still in prefill. One policy holds for them all."""

    stream: DecodeStream
    policy: ChunkPolicy
    ids: set[str] = field(default_factory=set)


class ChunkPolicies:
    """A revision is one command to a pod, however many prompts wait there."""

    def __init__(self, settings: RouterSettings, on_decision: Callable[[ChunkPolicy], None]) -> None:
        self._settings = settings
        self._on_decision = on_decision
        self._prompts: dict[PodView, _Prompts] = {}

    def current(self, pod: PodView) -> ChunkPolicy:
        return choose_chunk_policy(self._settings, pod.load, contended=bool(pod.some_live_ids()))

    def begin_prompt(self, pod: PodView, stream: DecodeStream, attempt_id: str) -> ChunkPolicy:
        """The policy for the attempt's first command, which revises the pod's other prompts too."""
        policy = self.current(pod)
        prompts = self._prompts.setdefault(pod, _Prompts(stream, policy))
        prompts.stream, prompts.policy = stream, policy
        prompts.ids.add(attempt_id)
        self._on_decision(policy)
        return policy

    def end_prompt(self, pod: PodView, attempt_id: str) -> None:
        """Call it whenever an attempt's streaming begins or ends."""
        if prompts := self._prompts.get(pod):
            prompts.ids.discard(attempt_id)
            if not prompts.ids:
                del self._prompts[pod]
        self.revise(pod)

    def revise(self, pod: PodView) -> None:
        prompts = self._prompts.get(pod)
        # A report may show a request as live before its outputs do. It does not contend with itself.
        if prompts is None or (len(prompts.ids) == 1 and prompts.ids == pod.some_live_ids()):
            return
        if (policy := self.current(pod)) != prompts.policy:
            if policy.size != prompts.policy.size:
                self._on_decision(policy)
            prompts.policy = policy
            prompts.stream.send(Command("", chunk_policy=policy))
