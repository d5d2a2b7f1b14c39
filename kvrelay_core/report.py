"""What a pod tells routers about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from kvrelay_core.tiers import TierLoad, TierReport
from kvrelay_core.version import POD_PROTOCOL

TRAFFIC_WINDOW_MS = 60_000


@dataclass(frozen=True)
class Identity:
    """What two pods must have in common to read each other's pages."""

    config: str  # a hash of the model's config, which a router can check without the weights
    dtype: str
    quantization: str
    page_size: int
    slot_layout: str
    ngram_table: str  # its format, and a hash of some rows
    weights: str  # a hash of every other tensor
    transport: str = "grpc"  # with NIXL, also how pages lie in the pool
    return_routed_experts: bool = False

    def difference(self, other: "Identity") -> str | None:
        """Name the first field that differs, with this side's value first."""
        if self.return_routed_experts != other.return_routed_experts:
            return "--return-routed-experts " + (
                "on against off" if self.return_routed_experts else "off against on"
            )
        for name in (each.name for each in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                return f"{name.replace('_', ' ')} {ours} against {theirs}"
        return None


@dataclass(frozen=True)
class PodInfo:
    role: str
    boot_id: str
    identity: Identity
    max_tokens: int  # the longest sequence: the model's context, or the pool if that is smaller
    # A prefix is a hit if the entries of its last so many pages are cached, with any gaps before. 0 is all.
    lookback: int = 0
    shares_cores: bool = False  # with the other pods of its `serve`
    protocol: int = POD_PROTOCOL  # 0 from the first release, which sent none
    version: str = ""
    tokenizer: Mapping[str, str] = field(default_factory=dict)  # its digest, if the pod decodes and has one
    peer_namespace: str = ""  # with --peer-cache. Pods that have the same one can fetch each other's prefixes


@dataclass(frozen=True)
class PageCounts:
    total: int = 0
    free: int = 0
    cached: int = 0  # in the prefix cache, and used by no request
    held: int = 0


@dataclass(frozen=True)
class Traffic:
    """The last minute's arrivals at a pod, from all routers. An age is the time since one arrived."""

    prompt_ages_ms: tuple[float, ...] = ()  # of the prompts that this pod computes
    prompt_tokens: tuple[int, ...] = ()  # what each has cost it, or may cost it if it is not done
    stream_ages_ms: tuple[float, ...] = ()  # of the choices that it decodes, with older ones that still run
    stream_tokens: tuple[int, ...] = ()  # how long each has turned out, or is expected to


@dataclass(frozen=True)
class Load:
    running: int = 0  # sequences that hold pages
    waiting: int = 0
    backlog_tokens: int = 0  # prefill tokens that this pod has yet to compute
    pages: PageCounts = PageCounts()
    pauses: int = 0  # since the pod started
    decoding_ids: tuple[str, ...] = ()  # ids, so that a router can leave a request out of its own contention
    decode_rows: int = 0  # one for each choice of those
    # What the pod has measured. Each is 0 until it has.
    decode_step_ms: float = 0.0  # a step with one row
    decode_row_ms: float = 0.0  # what each further row adds
    prefill_token_ms: float = 0.0  # and each token of a chunk
    transfer_token_ms: float = 0.0  # on a prefill pod: sending a token's pages
    # The rest come only when asked for. The list may be long, and the counters change with every step.
    request_ids: tuple[str, ...] = ()
    lane: Mapping[str, int] = field(default_factory=dict)
    totals: Mapping[str, float] = field(default_factory=dict)
    tiers: tuple[TierLoad, ...] = ()
    traffic: Traffic | None = None  # has to be asked for by name

    def step_ms(self, num_rows: float) -> float:
        """A step with no chunk. One without rows still reads the weights."""
        return self.decode_step_ms + self.decode_row_ms * max(0, num_rows - 1)


@dataclass(frozen=True)
class Report:
    number: int  # one more than the last report's
    load: Load
    stored: tuple[bytes, ...] = ()  # page hashes
    evicted: tuple[bytes, ...] = ()
    info: PodInfo | None = None  # on a stream's first report
    draining: bool = False  # it will stop soon, and should get no more requests
    # The requests that `load` now counts and no longer counts. A router adds those still on their way.
    joined: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    tiers: tuple[TierReport, ...] = ()
