"""What the scheduler asks of a forward, what comes back, and what it then announces."""

from dataclasses import dataclass, field

from kvrelay_core.api import TokenLogprobs
from kvrelay_core.request import Failure, Phase, PromptReport, PromptRoutes, Scores, Token
from pod_engine.cache.group import Copy, Region
from pod_engine.cache.states import NO_STATE
from pod_engine.scheduler.sequence import Sequence


@dataclass(slots=True)
class Span:
    """One sequence's rows in a forward: a chunk, a decode row, or a last chunk and the row after it."""

    sequence: Sequence
    start: int
    num_prefill: int
    decodes: bool
    drafts: list[int] = field(default_factory=list)  # rows after the decode row
    # A drafter's tokens, and how many drafts there may be. A grammar has the last word on them.
    guesses: list[int] = field(default_factory=list)
    max_drafts: int = 0
    source: str = ""  # of the drafts
    states: dict[int, int] = field(default_factory=dict)  # where to save the state after so many tokens
    coming_state: int = NO_STATE  # of a span planned ahead: where the running forward saves its state
    # For a drafter's own forwards: the rows' tokens, and whether they run again only for their hidden rows.
    token_ids: list[int] | None = None
    is_replay: bool = False

    @property
    def first_state(self) -> int:
        own = self.sequence.allocation.state
        return self.coming_state or (own.current if own else NO_STATE)

    @property
    def lacks_mask(self) -> bool:
        matcher = self.sequence.matcher
        return self.decodes and matcher is not None and not matcher.is_answered

    @property
    def drafts_start(self) -> int:
        return self.start + self.num_prefill + self.decodes

    @property
    def end(self) -> int:
        return self.start + self.num_prefill + self.decodes + len(self.drafts)

    @property
    def scored_positions(self) -> range:
        """The rows whose logits score the prompt token after them."""
        if not self.sequence.is_scoring:
            return range(0)
        return range(max(self.start, self.sequence.num_scored), self.start + self.num_prefill)


@dataclass(frozen=True)
class Plan:
    spans: list[Span]
    copies: list[Copy] = field(default_factory=list)  # before the forward

    @property
    def num_prefill(self) -> int:
        return sum(span.num_prefill for span in self.spans)


@dataclass(slots=True)
class SpanResult:
    # Of a span that decodes: the drafts that were right, and the token after them.
    tokens: list[tuple[int, TokenLogprobs | None]] = field(default_factory=list)
    routes: tuple[bytes, ...] = ()  # of the row that chose each of those, if its job asks for them
    failure: str | None = None
    scores: tuple[TokenLogprobs, ...] = ()
    lacks_mask: bool = False  # its grammar was late, so the span has to run again


@dataclass(frozen=True)
class Reserved:
    """Where a receiving job's transfer must write."""

    regions: tuple[Region, ...]  # by group
    num_cached: int  # the tokens that this pod could go on from without them


@dataclass(frozen=True)
class Recalled:
    """An older sequence needs a receiving job's pages. Its transfer should end now, with what it has."""


@dataclass(frozen=True)
class Computed:
    """More of an export's regions. They stay as they are until the job is cancelled."""

    regions: tuple[Region, ...]
    chunks: tuple[int, ...]  # since the last such event
    cached_tokens: int  # in all
    last: bool
    cache_tier: str = ""


Event = Reserved | Recalled | Computed | Scores | PromptRoutes | PromptReport | Token | Failure | Phase
