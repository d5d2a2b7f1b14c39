"""What the router knows of each pod: its last report, and the requests sent there since."""

import itertools
import logging
import secrets
from dataclasses import dataclass, field

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.report import Load, PodInfo, Report
from kvrelay_core.settings import Role

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Assignment:
    """One of this router's live requests, on one pod."""

    num_prefill: int  # the tokens that the pod is expected to compute
    reported: bool = False  # the pod's own load has counted it
    streaming: bool = False  # tokens can outrun the report that says so


@dataclass(eq=False)
class PodView:
    role: Role
    address: str
    own_prefix: str  # of this router's request ids
    problem: str | None = "not reached yet"
    info: PodInfo | None = None  # while connected
    load: Load = field(default_factory=Load)
    report_number: int = 0
    cached: set[bytes] = field(default_factory=set)
    assignments: dict[str, Assignment] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        return self.problem is None

    @property
    def max_tokens(self) -> int:
        return self.info.max_tokens if self.info else 0

    @property
    def page_size(self) -> int:
        return self.info.identity.page_size if self.info else 1

    @property
    def num_sequences(self) -> int:
        ended = sum(self._has_ended(request_id) for request_id in self.load.request_ids)
        return self.load.running + self.load.waiting - ended + len(self._unreported())

    @property
    def backlog_tokens(self) -> int:
        return self.load.backlog_tokens + sum(assignment.num_prefill for assignment in self._unreported())

    def is_contended(self, request_id: str) -> bool:
        """Whether any other request has live decode rows here, whichever router sent it."""
        reported = (other for other in self.load.decoding_ids if not self._has_ended(other))
        streaming = (other for other, own in self.assignments.items() if own.streaming)
        return any(other != request_id for other in itertools.chain(reported, streaming))

    def num_cached_tokens(self, hashes: PageHashes, num_readable: int) -> int:
        pages = range(num_readable // self.page_size)
        if self.info and self.info.recurrent:
            return self.page_size * next(
                (page + 1 for page in reversed(pages) if hashes[page] in self.cached), 0
            )
        return self.page_size * next((page for page in pages if hashes[page] not in self.cached), len(pages))

    def _has_ended(self, request_id: str) -> bool:
        return request_id.startswith(self.own_prefix) and request_id not in self.assignments

    def _unreported(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments.values() if not assignment.reported]


class Registry:
    def __init__(self, config_hash: str) -> None:
        self.pods: list[PodView] = []
        self._config_hash = config_hash
        self._connected: list[PodView] = []  # longest first
        self._own_prefix = f"{secrets.token_hex(6)}-"
        self._request_numbers = itertools.count()

    def mint_request_id(self) -> str:
        return f"{self._own_prefix}{next(self._request_numbers)}"

    def add(self, role: Role, address: str) -> PodView:
        self.pods.append(PodView(role, address, self._own_prefix))
        return self.pods[-1]

    def ready(self, role: Role) -> list[PodView]:
        return [pod for pod in self.pods if pod.role == role and pod.ready]

    def apply(self, pod: PodView, report: Report) -> bool:
        """Return False, and change nothing, if a report was missed. The caller then gets a new snapshot."""
        if report.info:
            pod.info, pod.cached = report.info, set()
            if pod not in self._connected:
                self._connected.append(pod)
            self._judge()
        elif report.number != pod.report_number + 1:
            return False
        pod.report_number, pod.load = report.number, report.load
        pod.cached.difference_update(report.evicted)
        pod.cached.update(report.stored)
        for request_id in pod.assignments.keys() & report.load.request_ids:
            pod.assignments[request_id].reported = True
        return True

    def disconnect(self, pod: PodView, reason: str) -> None:
        is_news = not str(pod.problem).startswith("unreachable")
        pod.info, pod.load, pod.cached, pod.problem = None, Load(), set(), f"unreachable ({reason})"
        if is_news:
            log.warning("The %s pod %s is %s", pod.role, pod.address, pod.problem)
        if pod in self._connected:
            self._connected.remove(pod)
            self._judge()

    def _judge(self) -> None:
        """All pods in use must match the decode pod that has been connected longest."""
        leader: PodView | None = None
        for pod in sorted(self._connected, key=lambda pod: pod.role != "decode"):
            problem = self._mismatch(pod, leader)
            if problem is None:
                leader = leader or pod
            if problem is None and pod.problem is not None:
                log.info("The %s pod %s is ready", pod.role, pod.address)
            elif problem != pod.problem:
                log.error("The %s pod %s is not used: %s", pod.role, pod.address, problem)
            pod.problem = problem

    def _mismatch(self, pod: PodView, leader: PodView | None) -> str | None:
        assert pod.info is not None
        if pod.info.role != pod.role:
            return f"it is a {pod.info.role} pod, but was given as --{pod.role}"
        if pod.info.identity.config != self._config_hash:
            return "it runs another model: its config.json differs from the router's"
        if leader and leader.info and (difference := pod.info.identity.difference(leader.info.identity)):
            return f"it does not match the {leader.role} pod {leader.address}: {difference}"
        return None
