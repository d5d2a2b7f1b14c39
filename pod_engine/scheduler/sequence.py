"""One choice of one request: its tokens, how many are computed, and its state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, Protocol

from kvrelay_core.page_hash import PageHashes
from kvrelay_core.request import ChunkPolicy, SamplingParams
from kvrelay_core.tiers import Peer
from pod_engine.cache.group import Demand
from pod_engine.cache.manager import Allocation
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.scheduler.acceptance import Acceptance


@dataclass(frozen=True)
class Destination:
    """What the pod that an export is for has already."""

    num_held: tuple[int, ...] = ()  # by cache group: where it lacks the first place
    num_cached: int = 0  # the tokens that it counts as cache hits
    num_scored: int = 0


@dataclass(frozen=True)
class Job:
    """A request, and this pod's part in it.

    "generate" computes the prompt and the answer. "receive" gets the prompt's pages from another pod
    first. "export" computes all but the prompt's last token, for another pod.
    """

    id: str
    prompt: tuple[int, ...]
    params: SamplingParams
    kind: Literal["generate", "receive", "export"] = "generate"
    destination: Destination = Destination()
    grammar: RemoteGrammar | None = None  # `params.grammar`, compiled
    # Each choice's tokens from another pod. If there are any, only these choices run.
    resumed: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    batch_id: str = ""  # jobs with the same one take turns with others as if they were one
    peer: Peer | None = None
    is_timed: bool = False  # each chunk of its prompt is announced as a Phase, by time.monotonic

    @property
    def choices(self) -> list[int]:
        return list(self.resumed or range(self.params.n))


@dataclass
class SharedPolicy:
    """The chunk policy of any number of jobs. Any thread may replace it, and the next plan follows."""

    current: ChunkPolicy


class NgramIndex(Protocol):
    """Guesses one sequence's next tokens from its earlier ones. Its length is how many it has been given."""

    def __len__(self) -> int: ...

    def extend(self, generated: list[int], /) -> None: ...

    def propose(self, max_tokens: int, min_chance: float, /) -> list[int]: ...


class State(Enum):
    WAITING = auto()
    RESTORING = auto()  # a cache tier is writing to its pages
    RECEIVING = auto()  # a transfer is writing to its pages
    RUNNING = auto()
    SENDING = auto()  # computed, and a transfer is still reading its pages
    PREEMPTED = auto()
    FINISHED = auto()


_NEXT_STATES = {
    State.WAITING: {State.RESTORING, State.RECEIVING, State.RUNNING, State.FINISHED},
    State.RESTORING: {State.PREEMPTED, State.FINISHED},
    State.RECEIVING: {State.RUNNING, State.PREEMPTED, State.FINISHED},
    State.RUNNING: {State.SENDING, State.PREEMPTED, State.FINISHED},
    State.SENDING: {State.FINISHED},
    State.PREEMPTED: {State.RESTORING, State.RUNNING, State.FINISHED},
    State.FINISHED: set(),
}


class Sequence:
    def __init__(self, job: Job, arrival: int, choice: int, policy: SharedPolicy, page_size: int) -> None:
        self.job = job
        self.arrival = arrival
        self.choice = choice
        self.batch_id = job.batch_id or job.id
        self.priority: float = job.params.priority  # first of all, once it has been passed over too often
        self.num_passes = 0
        self.policy = policy
        past = job.resumed.get(choice, ())
        self.token_ids = [*job.prompt, *past]
        self.prefill_end = len(self.token_ids) - 1  # the last token is the first decode row
        self.hashes = PageHashes(self.token_ids, page_size, job.params.cache_salt)
        self.state = State.WAITING
        self.num_computed = 0
        self.drafter: NgramIndex | None = None
        self.acceptance: Acceptance | None = None  # of a draft model's or an MTP layer's guesses
        self.matcher = job.grammar.new_matcher(past) if job.grammar else None
        self.awaits_mask = False  # its grammar was late for a step, so it sits out until it is woken
        self.chunk_snapshot = self.answer_snapshot = b""  # the pages at which it last left one of each
        self._allocation: Allocation | None = None

        # The prompt is the first choice's work. The others start once it is done.
        self.prompt_done = choice != job.choices[0]
        self.recalled = False
        self.num_scored = job.destination.num_scored
        self.num_exported = list(job.destination.num_held)  # by cache group
        self.chunks: list[int] = []  # not yet reported
        self.num_cached_tokens = 0
        self.num_seen = 0  # an earlier prompt began with so many of its tokens
        self.cache_tier = ""  # the last that gave it anything
        self.has_tried_tiers = False  # since it last ran
        self._num_reached = job.destination.num_cached  # tokens below this are already counted

    @property
    def seniority(self) -> tuple[int, int]:
        return (self.arrival, self.choice)

    @property
    def allocation(self) -> Allocation:
        if self._allocation is None:
            raise RuntimeError(f"a {self.state.name} sequence holds no pages")
        return self._allocation

    @property
    def has_pages(self) -> bool:
        return self._allocation is not None

    @property
    def can_run(self) -> bool:
        return self.state is State.RUNNING and not self.awaits_mask

    @property
    def num_slots_needed(self) -> int:
        return self.prefill_end if self.job.kind == "export" else len(self.token_ids)

    @property
    def num_prefill_left(self) -> int:
        """Tokens to compute before a decode row. After preemption they include the answer so far."""
        return len(self.token_ids) - 1 - self.num_computed

    @property
    def expects_transfer(self) -> bool:
        return (
            self.job.kind == "receive"
            and not self.prompt_done
            and self.state in (State.WAITING, State.RECEIVING)
        )

    @property
    def num_own_prefill(self) -> int:
        return 0 if self.expects_transfer else self.num_prefill_left

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.job.prompt)

    @property
    def num_tokens_left(self) -> int:
        return self.job.params.max_tokens - self.num_generated

    @property
    def is_scoring(self) -> bool:
        return self.job.params.prompt_logprobs is not None and not self.prompt_done

    @property
    def num_readable(self) -> int:
        """How many tokens may come from the cache. A token has to be computed to be scored."""
        return self.num_scored if self.is_scoring else len(self.token_ids) - 1

    def demand(self, max_chunk: int) -> Demand:
        chunk, end = min(self.policy.current.size or max_chunk, max_chunk), len(self.token_ids) - 1
        sizes = (len(self.job.prompt), self.num_readable, end, self.num_slots_needed, chunk)
        return Demand(self.hashes, *sizes, may_lag=self.job.kind != "export")

    def move_to(self, state: State, allocation: Allocation | None) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise RuntimeError(f"a {self.state.name} sequence cannot become {state.name}")
        self.state, self._allocation = state, allocation
        if allocation is None:
            self.num_computed, self.awaits_mask = 0, False

    def advance_to(self, num_computed: int, *, cached: bool = False) -> None:
        if num_computed <= self.num_computed:
            return
        if cached and not self.prompt_done:
            self.num_cached_tokens += max(0, num_computed - self._num_reached)
        self.num_computed = num_computed
        self._num_reached = max(self._num_reached, num_computed)

    def append(self, token_id: int) -> str | None:
        """Add a generated token. Return the finish reason if it is the last."""
        self.token_ids.append(token_id)
        if token_id in self.job.params.stop_token_ids:
            return "stop"
        if self.matcher:
            self.matcher.advance(token_id)
        return "length" if self.num_generated == self.job.params.max_tokens else None
