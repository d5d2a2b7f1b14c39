"""What the router knows of each pod: its last report, and the requests sent there since."""

import bisect
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvrelay_core.page_hash import longest_prefix
from kvrelay_core.report import Identity, Load, PodInfo, Report
from kvrelay_core.settings import Role
from kvrelay_core.tiers import TierView
from kvrelay_core.tokenizer_digest import Digest, differing_parts, short_hash
from kvrelay_core.version import FIRST_POD_PROTOCOL, POD_PROTOCOL, protocol_mismatch

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Assignment:
    """One of this router's live requests, on one pod."""

    num_prefill: int  # the tokens that the pod is expected to compute
    reported: bool = False  # the pod's own load has counted it
    pages: Sequence[bytes] = ()  # its prompt's hashes, while this pod computes them


@dataclass(eq=False)
class PodView:
    role: Role
    address: str
    own_prefix: str  # of this router's request ids
    problem: str | None = "not reached yet"
    info: PodInfo | None = None  # while connected
    draining: bool = False
    load: Load = field(default_factory=Load)
    report_number: int = 0
    cached: set[bytes] = field(default_factory=set)
    tiers: dict[str, TierView] = field(default_factory=dict)
    _coming: Counter[bytes] = field(default_factory=Counter)  # the `pages` of its assignments
    assignments: dict[str, Assignment] = field(default_factory=dict)
    # Assignments that have sent a token, which can arrive before the pod's report of them.
    streaming: set[str] = field(default_factory=set)
    _reported_ids: set[str] = field(default_factory=set)  # the requests that `load` counts
    # The report's figures, plus the requests still on their way, less those known to have ended.
    num_sequences: int = 0
    _backlog_tokens: int = 0
    num_assigned: int = 0  # requests, since the router met this pod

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
    def identity(self) -> Identity | None:
        return self.info.identity if self.info else None

    @property
    def backlog_tokens(self) -> int:
        """A late report may still count requests that have ended."""
        return self._backlog_tokens if self.num_sequences else 0

    @property
    def num_streams(self) -> int:
        """About how many requests have decode rows here, whichever router sent them."""
        return max(len(self.streaming), min(len(self.load.decoding_ids), self.num_sequences))

    def assign(self, request_id: str, num_prefill: int) -> None:
        self.assignments[request_id] = Assignment(num_prefill)
        self.num_assigned += 1
        self._correct(1, num_prefill)

    def expect_pages(self, request_id: str, hashes: Sequence[bytes]) -> None:
        """It computes this assignment's prompt, and a later one that starts alike would share the pages."""
        self.assignments[request_id].pages = hashes
        self._coming.update(hashes)

    def unassign(self, request_id: str) -> None:
        assignment = self.assignments.pop(request_id)
        for page in assignment.pages:
            if (count := self._coming.pop(page)) > 1:
                self._coming[page] = count - 1
        self.streaming.discard(request_id)
        if not assignment.reported:
            self._correct(-1, -assignment.num_prefill)
        elif request_id in self._reported_ids:
            self._correct(-1)

    def take_load(self, load: Load, joined: Iterable[str] = (), left: Iterable[str] = ()) -> None:
        """Its work follows what has changed, and not the number of requests."""
        self._correct(
            load.running + load.waiting - self.load.running - self.load.waiting,
            load.backlog_tokens - self.load.backlog_tokens,
        )
        self.load = load
        for request_id in left:
            self._reported_ids.discard(request_id)
            self._correct(self._has_ended(request_id))
        for request_id in joined:
            self._reported_ids.add(request_id)
            if (assignment := self.assignments.get(request_id)) and not assignment.reported:
                assignment.reported = True
                self._correct(-1, -assignment.num_prefill)
            else:
                self._correct(-self._has_ended(request_id))

    def forget_load(self) -> None:
        self.take_load(Load(), left=list(self._reported_ids))

    def some_live_ids(self) -> set[str]:
        """Up to two of the requests with decode rows here, whichever router sent them."""
        found = set[str]()
        for request_id in itertools.chain(self.streaming, self.load.decoding_ids):
            if not self._has_ended(request_id):
                found.add(request_id)
                if len(found) == 2:
                    break
        return found

    def num_cached_pages(
        self, depths: dict[bytes, int], hashes: list[bytes], *, or_coming: bool = False
    ) -> int:
        """How long a hit it has for a prompt. `depths` gives the pages up to each of its `hashes`.

        `or_coming` counts the pages that it is computing too, unless a hit needs a window or a state.
        """
        if self.info and self.info.lookback:
            deepest = max((depths[found] for found in self.cached & depths.keys()), default=0)
            return longest_prefix(lambda page: hashes[page] in self.cached, self.info.lookback, 0, deepest)
        cached, coming = self.cached, self._coming if or_coming else ()
        if not hashes or (hashes[0] not in cached and hashes[0] not in coming):
            return 0
        # A pod evicts a page only after all that follow it.
        return bisect.bisect_left(hashes, True, key=lambda page: page not in cached and page not in coming)

    def _correct(self, num_sequences: int, num_tokens: int = 0) -> None:
        self.num_sequences += num_sequences
        self._backlog_tokens += num_tokens

    def _has_ended(self, request_id: str) -> bool:
        return request_id.startswith(self.own_prefix) and request_id not in self.assignments


@dataclass(frozen=True)
class _Standard:
    role: Role
    address: str
    identity: Identity


class Registry:
    def __init__(self, config_hash: str, *, return_routed_experts: bool = False) -> None:
        self.pods: list[PodView] = []
        self.tokenizer: Digest = {}  # the router's, which a pod's must equal if it has one
        self._config_hash = config_hash
        self._return_routed_experts = return_routed_experts
        self._connected: list[PodView] = []  # longest first
        self._ready: dict[Role, list[PodView]] = {"prefill": [], "decode": []}
        self._absent: _Standard | None = None  # if its last decode pod was lost, and may come back
        self._own_prefix = f"{secrets.token_hex(6)}-"
        self._request_numbers = itertools.count()

    def mint_request_id(self) -> str:
        return f"{self._own_prefix}{next(self._request_numbers)}"

    def add(self, role: Role, address: str) -> PodView:
        self.pods.append(PodView(role, address, self._own_prefix))
        return self.pods[-1]

    def remove(self, pod: PodView) -> None:
        self.pods.remove(pod)
        self._forget(pod, "removed")

    def ready(self, role: Role) -> list[PodView]:
        """The same list until any pod's readiness changes."""
        return self._ready[role]

    def apply(self, pod: PodView, report: Report) -> bool:
        """Return False, and change nothing, if a report was missed. The caller then gets a new snapshot."""
        if not report.info and report.number != pod.report_number + 1:
            return False
        if report.info:
            if (
                self._absent
                and self._absent.address == pod.address
                and self._absent.identity != report.info.identity
            ):
                self._absent = None  # it was replaced on purpose
            pod.info, pod.cached, pod.tiers = report.info, set(), {}
            pod.forget_load()
            if pod not in self._connected:
                self._connected.append(pod)
        if report.info or report.draining != pod.draining:
            pod.draining = report.draining
            self._judge()
        pod.report_number = report.number
        pod.take_load(report.load, report.joined, report.left)
        pod.cached.difference_update(report.evicted)
        pod.cached.update(report.stored)
        for tier in report.tiers:
            pod.tiers.setdefault(tier.name, TierView()).apply(tier)
        return True

    def disconnect(self, pod: PodView, reason: str) -> None:
        if not str(pod.problem).startswith("unreachable"):
            level = logging.INFO if pod.draining else logging.WARNING
            log.log(level, "The %s pod %s is unreachable (%s)", pod.role, pod.address, reason)
        self._forget(pod, f"unreachable ({reason})")

    def stop_expecting(self) -> None:
        """Let a pod of another kind set the standard, in place of the last one, which was lost."""
        self._absent = None
        self._judge()

    def _forget(self, pod: PodView, problem: str) -> None:
        if pod.info and self._ready["decode"] == [pod]:
            self._absent = _Standard(pod.role, pod.address, pod.info.identity)
        pod.info, pod.cached, pod.tiers, pod.draining, pod.problem = None, set(), {}, False, problem
        pod.forget_load()
        if pod in self._connected:
            self._connected.remove(pod)
            self._judge()

    def _judge(self) -> None:
        """All pods in use must match the decode pod that has been connected longest, and isn't draining."""
        leader = self._absent
        addresses: dict[str, str] = {}  # by boot id, because a name may give one pod's IPv4 and IPv6 address
        for pod in sorted(self._connected, key=lambda pod: pod.role != "decode"):
            problem = "draining" if pod.draining else self._mismatch(pod, leader)
            if problem is None and pod.info:
                leader = leader or _Standard(pod.role, pod.address, pod.info.identity)
                first = addresses.setdefault(pod.info.boot_id, pod.address)
                problem = None if first == pod.address else f"it is the same pod as {first}"
            if problem != pod.problem and problem in (None, "draining"):
                log.info("The %s pod %s is %s", pod.role, pod.address, problem or "ready")
            elif problem != pod.problem:
                log.error("The %s pod %s is not used: %s", pod.role, pod.address, problem)
            pod.problem = problem
        self._ready = {
            role: [pod for pod in self.pods if pod.role == role and pod.ready] for role in self._ready
        }
        self._connected.sort(key=lambda pod: not pod.ready)  # time out of use earns no seniority
        if self._ready["decode"]:
            self._absent = None

    def _mismatch(self, pod: PodView, leader: _Standard | None) -> str | None:
        assert pod.info is not None
        if pod.info.protocol != POD_PROTOCOL:
            return protocol_mismatch(pod.info.protocol or FIRST_POD_PROTOCOL, POD_PROTOCOL)
        if pod.info.role != pod.role:
            return f"it is a {pod.info.role} pod, but was given as --{pod.role}"
        if pod.info.identity.config != self._config_hash:
            return "it runs another model: its config.json differs from the router's"
        if pod.info.tokenizer and (parts := differing_parts(self.tokenizer, pod.info.tokenizer)):
            return (
                f"its tokenizer {short_hash(pod.info.tokenizer)} differs from the router's "
                f"{short_hash(self.tokenizer)} in its {', '.join(parts)}; give both the same --tokenizer"
            )
        if pod.info.identity.return_routed_experts != self._return_routed_experts:
            has, lacks = ("the router", "this pod") if self._return_routed_experts else ("it", "the router")
            return f"{has} runs with --return-routed-experts, and {lacks} without"
        if leader and (difference := pod.info.identity.difference(leader.identity)):
            return f"it does not match the {leader.role} pod {leader.address}: {difference}"
        return None
